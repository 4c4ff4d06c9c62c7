"""The C steps of docs/vendor.md run, and print what the page shows.

storage-conformance's `guide` test follows the Rust steps.
"""

import re
import shlex
import sys

from support import ROOT, run

SHOWN_CASE = "npu-ipc::copies_touch_exactly_their_range"


def test_the_c_steps_print_what_the_page_shows(tmp_path):
    page = (ROOT / "docs/vendor.md").read_text()
    # The first step installs the command, which this package brings too.
    steps = page[page.index("### 2. Build the example") : page.index("## In Rust")]
    command = f'tensorlend() {{ {shlex.quote(sys.executable)} -m tensorlend "$@"; }}\n'
    (tmp_path / "tensorlend").symlink_to(ROOT)
    printed = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", steps, re.M | re.S):
        if language == "sh":
            # The Rust test `conformance_command` runs every case with these same arguments.
            script = block.replace("tensorlend conformance", f"tensorlend conformance {SHOWN_CASE}")
            printed = run("sh", "-ec", command + script, cwd=tmp_path).stdout.splitlines()
        else:
            assert set(block.splitlines()) - {"..."} <= set(printed)
    assert printed[-1] == "1 passed, 0 failed, 0 skipped"
