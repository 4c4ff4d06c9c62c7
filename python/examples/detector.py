"""Find the white square in the newest frame of the Rust camera.

python detector.py PATH [FRAMES]

Start it before or after the camera, and restart either at will.
"""

import itertools
import sys

import numpy as np

import tensorlend as tl


def main(path: str, frames: str | None = None) -> None:
    with tl.Subscriber(path) as camera:
        for _ in range(int(frames)) if frames else itertools.count():
            frame = camera.recv()
            image = np.asarray(frame["image"])  # A read-only view of the camera's memory.
            left = image[::8, :, 0].any(axis=0).argmax()
            print(f"frame {frame['number']}: square at {left}, {camera.missed} missed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
