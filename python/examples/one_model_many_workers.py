"""Several workers run one copy of a transformers model.

    python one_model_many_workers.py [MODEL_FOLDER] [--workers N]

`serve` loads the folder's weights once. Each worker builds the model without any, and
attaches. Without a folder, a small GPT-2 with random weights is made, so nothing is downloaded.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import tensorlend.torch as tlt

PROMPT = [[1, 2, 3, 4]]


def work(folder: Path, socket: Path) -> tuple[float, int, int]:
    model = tlt.attach_model(socket, folder)
    with torch.inference_mode():
        output = model(torch.tensor(PROMPT))[0]
    total = sum(parameter.nbytes for parameter in model.parameters())
    return output.norm().item(), tlt.shared_bytes(model), total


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
        # Forking saves each worker its imports. Any process can attach, however it was started.
        context = multiprocessing.get_context("fork")
        with tlt.serve(folder, socket), ProcessPoolExecutor(args.workers, context) as workers:
            jobs = [workers.submit(work, folder, socket) for _ in range(args.workers)]
    for number, job in enumerate(jobs):
        norm, shared, total = job.result()
        print(f"worker {number}: output norm {norm:.4f}, {shared} of {total} bytes shared")


if __name__ == "__main__":
    main()
