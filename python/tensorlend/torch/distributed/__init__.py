"""A broadcast over `torch.distributed` that leaves one copy on each host."""

from ._broadcast import broadcast

__all__ = ["broadcast"]
