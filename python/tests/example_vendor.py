"""What a vendor's torch package would be for the example plug-in, on torch's Python back-end API.

Its tensors are real PrivateUse1 tensors in the plug-in's memory. That memory has host addresses, so
a kernel is the CPU's, run on aliases. Only `fill_` runs late, on the current stream.
"""

import ctypes
import time
import types
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from device_support import Npu

# Not the back end's name, which is "npu".
NAME = "acme"
CPU, EXTERNAL = 1, 12
ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabel(tensor, device_type, index=0):
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    # A DLTensor starts with its address, which its device follows.
    (ctypes.c_int32 * 2).from_address(_pointer_of(capsule, b"dltensor") + 8)[:] = device_type, index
    return torch.from_dlpack(capsule)


class Vendor:
    """`torch.acme`."""

    def __init__(self, plugin):
        self.npu, self.stream, self.device = Npu(plugin), 0, 0
        _setup_privateuseone_for_python_backend(NAME, self)
        self.library = torch.library.Library("aten", "IMPL", "PrivateUse1")
        self.library.impl("empty.memory_format", self.empty)
        self.library.impl("empty_strided", self.empty_strided)
        self.library.impl("fill_.Scalar", self.fill_)
        self.library.impl("_copy_from", lambda source, into, *_: self.run(aten.copy_, into, source))
        for view in ("set_.source_Storage_storage_offset", "set_.source_Storage"):
            self.library.impl(view, self.set_)
        for op in (aten.as_strided.default, aten.view.default):
            self.library.impl(op, lambda *args, op=op: op.redispatch(ON_THE_CPU, *args))
        self.library.impl("cat.out", lambda *args, out: self.run(aten.cat.out, *args, out=out))

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        pass

    def device_count(self):
        return 2

    def current_device(self):
        return self.device

    def current_stream(self, index):
        return types.SimpleNamespace(acme_stream=self.stream)

    def empty(self, size, memory_format=None, **options):
        return self.empty_strided(size, torch.empty(size, device="meta").stride(), **options)

    def empty_strided(self, size, stride, dtype=None, device=None, **_):
        like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
        index, nbytes = device.index or 0, max(like.untyped_storage().nbytes(), 16)
        address = self.npu.malloc(index, nbytes)
        memory = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(memory, self.npu.free, index, address)
        flat = torch.frombuffer(memory, dtype=like.dtype)
        return relabel(flat.as_strided(size, stride), EXTERNAL, index)

    def set_(self, tensor, storage, *layout):
        layout = layout or (0, [storage.nbytes() // tensor.element_size()], [1])
        op = aten.set_.source_Storage_storage_offset
        return op.redispatch(ON_THE_CPU, tensor, storage, *layout)

    def fill_(self, tensor, value):
        alias = relabel(tensor, CPU)
        self.npu.launch(self.stream, lambda: (time.sleep(0.2), alias.fill_(value)))
        return tensor

    def run(self, op, *args, **kwargs):
        def alias(tensor):
            return tensor if tensor.is_cpu else relabel(tensor, CPU)

        self.npu.wait(self.stream)
        on_cpu, options = tree_map_only(torch.Tensor, alias, (args, kwargs))
        op(*on_cpu, **options)
        return kwargs.get("out", tree_leaves(args)[0])
