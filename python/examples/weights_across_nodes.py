"""Give every rank a model's weights, with one transfer and one copy in memory for each node.

On each node, with its own --node-rank:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 2 --master-addr HOST weights_across_nodes.py
"""

import torch
import torch.distributed as dist
from torch import nn

import tensorlend.torch as tlt
from tensorlend.torch.distributed import broadcast


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 8))


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with torch.device("meta"):
        model = build_model()

    # A real job would read rank 0's weights with `tlt.load`.
    weights = broadcast(build_model().state_dict() if rank == 0 else None)
    tlt.assign(model, weights)

    output = model(torch.ones(256)).sum().item()
    print(f"rank {rank}: output {output:.5f}, {tlt.shared_bytes(model)} bytes shared\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
