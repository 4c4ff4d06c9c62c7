"""Installing as a user would, into clean places outside the checkout.

A git URL gives the last commit, so the tests that use one do not see uncommitted changes.
"""

import json
import os
import sys
from pathlib import Path

import pytest

import needs
from support import ROOT, examples_in, run

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def clean_environment():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The registry's crates are compiled once for all of these tests. The checkout's own directory
    # would not do: cargo would take a clone's build for that of the uncommitted changes.
    environment["CARGO_TARGET_DIR"] = str(ROOT / "target/install")
    # Optimising takes most of a build, and the wheel has been through it.
    return environment | {
        "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
        "CARGO_PROFILE_RELEASE_LTO": "off",
    }


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout: clone the source")
    needs.require("git")
    return f"file://{ROOT}", run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()


def install_and_use(requirement, directory):
    options = {"cwd": directory, "env": clean_environment(), "timeout": None}
    # Debian's Python cannot put pip into an environment without a further package.
    run(sys.executable, "-m", "venv", "--without-pip", "venv", **options)
    programs = directory / "venv/bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", requirement, **options)
    (directory / "example.py").write_text(examples_in("README.md")[0])
    run(programs / "python", "example.py", **options)
    assert json.loads(run(programs / "tensorlend", "doctor", "--json", **options).stdout)
    run(programs / "tensorlend", "demo", **options)


def test_the_wheel_serves_every_python_and_links_to_no_framework(tmp_path):
    if "TENSORLEND_TEST_WHEEL" not in os.environ:
        pytest.skip("TENSORLEND_TEST_WHEEL names no wheel")
    wheel = Path(os.environ["TENSORLEND_TEST_WHEEL"])
    assert "-cp310-abi3-" in wheel.name
    install_and_use(wheel, tmp_path)
    (library,) = tmp_path.glob("venv/lib/*/site-packages/tensorlend/*.so")
    linked = run("ldd", library).stdout
    assert "libc.so" in linked
    assert not any(name in linked for name in ("libtorch", "libc10", "libcu", "libpython"))


def test_pip_installs_from_a_git_url(git_url, tmp_path):
    url, commit = git_url
    install_and_use(f"git+{url}@{commit}", tmp_path)


def test_cargo_installs_the_command_and_its_demo_runs(git_url, tmp_path):
    url, commit = git_url
    # cargo would keep its clone of a git URL in the user's home.
    run("git", "clone", "--quiet", url, tmp_path / "source")
    run("git", "checkout", "--quiet", commit, cwd=tmp_path / "source")
    options = {"cwd": tmp_path, "env": clean_environment(), "timeout": None}
    run("cargo", "install", "--locked", "--path=source/crates/tensorlend", "--root=.", **options)
    run(tmp_path / "bin/tensorlend", "demo", **options)
