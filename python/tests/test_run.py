"""`python -m tensorlend run`."""

import os
import signal
import sys

import pytest

from support import python, run, with_small_dev_shm

RUN = [sys.executable, "-m", "tensorlend", "run", "--"]

UNCHANGED = """
import torch, torch.multiprocessing as mp

def work(rank, tensor):
    tensor += torch.ones(8 << 20).share_memory_()

if __name__ == "__main__":
    tensor = torch.zeros(8 << 20).share_memory_()
    mp.spawn(work, (tensor,))
    (batch,) = torch.utils.data.DataLoader([tensor] * 2, 2, num_workers=1)
    print("the sum is", batch[:, -1].sum().item())
"""


def test_an_unchanged_program_fits_a_small_dev_shm_only_under_run(tmp_path):
    (script := tmp_path / "program.py").write_text(UNCHANGED)
    assert run(*with_small_dev_shm(sys.executable, script, mib=16), check=False).returncode != 0
    assert "the sum is 2" in run(*with_small_dev_shm(*RUN, sys.executable, script, mib=16)).stdout


@pytest.mark.newest
def test_it_reaches_each_rank_of_torchrun(tmp_path):
    (script := tmp_path / "program.py").write_text(UNCHANGED)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*RUN, sys.executable, *torchrun, "--nproc-per-node=2", script]
    assert run(*with_small_dev_shm(*command, mib=16)).stdout.count("the sum is") == 2


@pytest.mark.parametrize("first", ["torch", "tensorlend.torch", "tensorlend.torch.multiprocessing"])
def test_any_import_of_torch_installs(first):
    source = f"""
        import importlib.util, sys
        assert importlib.util.find_spec("torch")
        assert not {{"torch", "tensorlend"}} & sys.modules.keys()
        import {first}, torch, tensorlend.torch as tlt
        assert tlt.is_lent(torch.ones(1).share_memory_())
        assert type(torch.__spec__.loader).__name__ == "SourceFileLoader"
    """
    assert "tensorlend" not in run(*RUN, *python(source)).stderr


def test_an_existing_sitecustomize_still_runs_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized'); mark = 7")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    program = python("import sitecustomize; print(sitecustomize.mark)")
    done = run(*RUN, *RUN, *program, env=environment | {"PYTHONUNBUFFERED": "1"})
    assert (done.stdout.split(), done.stderr) == (["customized"] * 3 + ["7"], "")


def test_an_interpreter_without_the_package_warns_and_goes_on():
    source = "import sys; sys.modules['tensorlend'] = None; import torch; print('went on')"
    done = run(*RUN, *python(source))
    assert done.stdout == "went on\n" and "tensorlend is not in force" in done.stderr


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["sh", "-c", 'echo "$@" >&2; exit 5', "sh", "--", "-h"], 5, "-- -h"),
        (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE, ""),
        (["no-such-program"], 127, "no-such-program"),
        ([], 2, "no command"),
    ],
)
def test_the_command_has_its_own_arguments_signals_and_status(command, status, words):
    done = run(*RUN, *command, check=False)
    assert done.returncode == status and words in done.stderr


def test_a_closed_folder_on_the_path_does_not_make_a_missing_command_a_forbidden_one(tmp_path):
    (tmp_path / "closed").mkdir(mode=0)
    (tmp_path / "text").touch()
    env = os.environ | {"PATH": f"{tmp_path}/closed:{tmp_path}"}
    missing, text = (run(*RUN, name, check=False, env=env) for name in ("absent", "text"))
    assert missing.returncode == 127 and "No such file" in missing.stderr
    assert text.returncode == 126 and "Permission denied" in text.stderr
