"""GPUDirect Storage, called as `torch.cuda.gds` is.

A storage is one of torch's, or a `tensorlend.Tensor` that covers its own, on any device. Without
cuFile the same calls work through host buffers, and say so.

    >>> import os
    >>> source, target = tl.empty(3, "uint8"), tl.empty(3, "uint8")
    >>> source.write(b"abc")
    >>> with gds.GdsFile("raw.bin", os.O_CREAT | os.O_RDWR) as file:
    ...     file.save_storage(source), file.load_storage(target), file.last_transfer.path
    (3, 3, 'host')
"""

from ._gds import GdsFile, gds_deregister_buffer, gds_register_buffer, is_available

__all__ = ["GdsFile", "gds_deregister_buffer", "gds_register_buffer", "is_available"]
