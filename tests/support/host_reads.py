"""Finds host reads of device values on a CPU, where no read would otherwise show.

Each storage is stamped with the newest step that its contents depend on. A tensor from outside
the step counts as current; one made from host data alone has no stamp. Reading anything younger
than two steps would stall a GPU. An operator's insides are opaque, which exempts attention.
"""

import math
import traceback
import weakref
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
READS |= {"__index__", "equal", "allclose"}
DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _tensors(tree):
    """Packed weights are left out: they have no storage."""
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and not t.is_mkldnn]


class HostReads:
    def __init__(self):
        self._stamps = weakref.WeakKeyDictionary()
        self._now = 0
        self._found = []

    @contextmanager
    def step(self):
        """Yields a list, which then holds the step's forbidden reads."""
        self._now, self._found = self._now + 1, []
        with _Calls(self), _Operators(self):
            yield self._found

    def newest(self, tensors):
        stamps = (self._stamps.get(tensor.untyped_storage(), self._now) for tensor in tensors)
        return max(stamps, default=-math.inf)

    def stamp(self, tensors, step):
        self._stamps.update({tensor.untyped_storage(): step for tensor in tensors})

    def check(self, name, tensors):
        if self.newest(tensors) > self._now - 2:
            stack = traceback.extract_stack()
            frames = [f for f in stack if "/torch/" not in f.filename and f.filename != __file__]
            self._found.append(f"{name} at {frames[-1].filename}:{frames[-1].lineno}")


class _Calls(TorchFunctionMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if (name := getattr(func, "__name__", "")) in READS:
            self.reads.check(name, _tensors(args))
        return func(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with self:  # under inference mode, operators arrive before they are broken down
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        inputs = [] if name == "lift_fresh" else _tensors((args, kwargs))
        if name in INDEXING:
            self.reads.check(name, [t for t in _tensors(args[1]) if t.dtype == torch.bool])
        elif DATA_DEPENDENT & set(func.tags) and kwargs.get("output_size") is None:
            self.reads.check(name, inputs)
        result = func(*args, **kwargs)
        if name == "lift_fresh" or not func.is_view:
            self.reads.stamp(_tensors(result), self.reads.newest(inputs))
        return result
