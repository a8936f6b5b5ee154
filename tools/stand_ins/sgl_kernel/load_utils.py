"""The prebuilt libraries are not in the bundle, so there is nothing to load."""

_load_architecture_specific_ops = _preload_cuda_library = lambda: None
