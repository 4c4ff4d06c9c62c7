"""Have worker.c or worker.cpp scale an array in place.

python client.py PATH
"""

import sys

import numpy as np

import tensorlend as tl


def main(path: str) -> None:
    x = np.asarray(tl.empty(3, "float32"))
    x[:] = [1, 2, 3]
    with tl.connect(path, timeout=60) as worker:
        worker.send({"x": x, "factor": 2})
        total = np.asarray(worker.recv()["total"])
    print(x, total)


if __name__ == "__main__":
    main(*sys.argv[1:])
