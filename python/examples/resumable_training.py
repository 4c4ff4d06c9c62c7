"""Trains a small model with `save_async`, and goes on from its checkpoint if there is one.

python resumable_training.py run.safetensors --die-at 10   # Is killed just after a save.
python resumable_training.py run.safetensors               # Prints what an unbroken run would.
"""

import argparse
import contextlib
import os
import random
import signal

import numpy as np
import torch

import tensorlend.torch as tlt

STEPS, SAVE_EVERY = 30, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--die-at", type=int, help="kill this process after that step")
    options = parser.parse_args()

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    layers = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.1)
    model = torch.nn.Sequential(*layers, torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimiser, [8, 20], gamma=0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    parts = {"model": model, "optimiser": optimiser, "scheduler": scheduler, "scaler": scaler}

    done = 0
    # Unlike a check that the file exists, this waits for a first save that is still being written.
    with contextlib.suppress(FileNotFoundError):
        state = tlt.load_state(options.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        random.setstate(state["random"]["python"])
        np.random.set_state(state["random"]["numpy"])
        torch.set_rng_state(state["random"]["torch"])
        done = state["step"]

    for step in range(done + 1, STEPS + 1):
        inputs = torch.from_numpy(np.random.randn(random.randint(16, 32), 8)).float()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        scheduler.step()
        print(f"step {step}: loss {loss.item()}", flush=True)

        if step % SAVE_EVERY == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            state["step"] = step
            state["random"] = {
                "python": random.getstate(),
                "numpy": np.random.get_state(),
                "torch": torch.get_rng_state(),
            }
            tlt.save_async(state, options.checkpoint)
        if step == options.die_at:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
