"""Loading in another dtype, and loading slices."""

import torch

from tensorlend import _native


def test_storages_load_from_given_offsets_of_any_file(tmp_path):
    values, path = torch.arange(12.0).view(3, 4), tmp_path / "raw"
    path.write_bytes(b"odd" + values.numpy().tobytes())
    entries = [("w", torch.float32, (3, 4), path, 3), ("tag", "uint8", (3,), path, 0)]
    options = {"dtype": torch.bfloat16, "slices": {"w": (..., slice(1, 3))}, "entries": entries}
    tensors, _, _ = _native.load(path, None, None, None, False, False, None, **options)
    assert torch.equal(_native.to_torch(tensors["w"]), values[:, 1:3].bfloat16())
    assert _native.to_torch(tensors["tag"]).tolist() == list(b"odd")
