"""The one prebuilt operator that a dense model's default launch calls, for its prefill graphs."""

import torch


def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same memory that does not keep it allocated."""
    storage = tensor.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())
