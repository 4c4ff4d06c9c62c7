"""Several workers run one copy of a transformers model.

    python one_model_many_workers.py [MODEL_FOLDER] [--workers N]

`tensorlend serve` loads the folder's weights once. Each worker builds the model without any, and
attaches. Without a folder, a small GPT-2 with random weights is made, so nothing is downloaded.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import tensorlend.torch as tlt

PROMPT = [[1, 2, 3, 4]]


def attach_model(folder: Path, socket: Path) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = getattr(transformers, config.architectures[0])
    weights = tlt.attach(socket, timeout=600)
    # In the checkpoint's own dtype, transformers takes the tensors as they are.
    return architecture.from_pretrained(None, config=config, state_dict=weights, dtype="auto")


def shared_bytes(model: torch.nn.Module) -> int:
    """Count the parameters that lie in the server's memory, by the kernel's account."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    lent = [line.split()[0].split("-") for line in lines if "memfd:tensorlend" in line]
    spans = [range(int(start, 16), int(end, 16)) for start, end in lent]
    return sum(p.nbytes for p in model.parameters() if any(p.data_ptr() in s for s in spans))


def work(folder: Path, socket: Path) -> tuple[float, int, int]:
    model = attach_model(folder, socket)
    with torch.inference_mode():
        output = model(torch.tensor(PROMPT))[0]
    return output.norm().item(), shared_bytes(model), sum(p.nbytes for p in model.parameters())


def make_small_model(folder: Path) -> Path:
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=4, n_embd=128)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--workers", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or make_small_model(Path(scratch, "model"))
        socket = Path(scratch, "weights.sock")
        command = [sys.executable, "-m", "tensorlend", "serve", folder, "--socket", socket]
        # Forking saves each worker its imports. Any process can attach, however it was started.
        context = multiprocessing.get_context("fork")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not server.stdout or not server.stdout.readline().startswith("ready"):
                    sys.exit("the server could not load the model")
                with ProcessPoolExecutor(args.workers, context) as workers:
                    jobs = [workers.submit(work, folder, socket) for _ in range(args.workers)]
            finally:
                server.terminate()
    for number, job in enumerate(jobs):
        norm, shared, total = job.result()
        print(f"worker {number}: output norm {norm:.4f}, {shared} of {total} bytes shared")


if __name__ == "__main__":
    main()
