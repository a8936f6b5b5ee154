"""What a CUDA graph does, on a CPU: operators are recorded with their addresses, and replayed
with none of the Python around them.

So it fails as a graph would. A Python value stays as it was at capture. A tensor that was rebound
is still read at its old address, and one that was freed raises. A host read during capture raises.
It does not see races between streams, or between graphs that share a memory pool.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import ref

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sglang_hspark.errors import LaunchError

# On a CPU these reach no operator.
_READING_METHODS = {"tolist", "numpy", "cpu", "__array__"}
_READING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COLLECTIVES = "c10d"  # they declare no writes, and return work to wait for
_SPOILT = 0xA5  # a byte that makes wild indices
_LARGE, _LEAST_FREE = 2**20, 2**30  # bytes


class GraphError(RuntimeError):
    pass


def strided_tensors(tree: Any) -> list[Tensor]:
    """Packed weights are left out: they have no storage."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_mkldnn]


class DeviceWatch(TorchDispatchMode):
    """Tells a subclass of each basic operator, and of each call that would wait for a GPU."""

    def host_read(self, name: str, tensors: list[Tensor]) -> None:
        raise NotImplementedError

    def operate(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Methods(self.host_read), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with self:  # under inference mode, operators arrive before they are broken down
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if name in _INDEXING:
            masks = [t for t in strided_tensors(args[1]) if t.dtype == torch.bool]
            fills = name != "index" and len(args[1]) == 1 and not args[2].dim()  # as `masked_fill`
            if masks and not fills:
                self.host_read(name, masks)
        elif _READING_TAGS & set(func.tags) and kwargs.get("output_size") is None:
            self.host_read(name, strided_tensors((args, kwargs)))
        return self.operate(func, args, kwargs)


class _Methods(TorchFunctionMode):
    def __init__(self, host_read: Callable[[str, list[Tensor]], None]) -> None:
        super().__init__()
        self.host_read = host_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READING_METHODS:
            self.host_read(name, strided_tensors(args))
        if name == "one_hot" and args[1:]:  # on a CPU alone, it reads the classes to check them
            return (args[0][..., None] == torch.arange(args[1])).long()
        return func(*args, **kwargs or {})


class _Call(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Tensor]  # where its new tensors go; empty if it makes none


class Recording(DeviceWatch):
    capturing = False

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._constants: list[Tensor] = []
        self._own: dict[int, torch.UntypedStorage] = {}  # made during the capture, by address
        self._borrowed: dict[int, tuple[ref[torch.UntypedStorage], str]] = {}
        self._before: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def capture(self, function: Callable[[], Any]) -> Any:
        """A real capture runs nothing, so afterwards no buffer has changed and no result is set."""
        Recording.capturing = True
        try:
            with self.watching():
                return function()
        finally:
            Recording.capturing = False
            for storage, contents in self._before.values():
                storage.copy_(contents)
            self._before.clear()
            for storage in self._own.values():
                torch.empty(0, dtype=torch.uint8).set_(storage).fill_(_SPOILT)

    @torch.inference_mode()
    def replay(self) -> None:
        for address, (alive, description) in self._borrowed.items():
            if (storage := alive()) is None or storage.data_ptr() != address:
                raise GraphError(f"a graph reads {description}, which has been freed")
        for operator, args, kwargs, results in self._calls:
            fresh = operator(*args, **kwargs)
            if operator.namespace == _COLLECTIVES:
                tree_leaves(fresh)[-1].wait()
            elif results:
                for result, value in zip(results, strided_tensors(fresh), strict=True):
                    result.copy_(value)

    def host_read(self, name: str, tensors: list[Tensor]) -> None:
        raise GraphError(f"`{name}` reads the device during a capture")

    def operate(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten.lift_fresh.default:  # host data, as in `x[i] = 0`
            if args[0].dim():
                raise GraphError("host data is copied to the device during a capture")
            self._constants.append(args[0])
            return args[0]
        given = dict(zip((own.name for own in operator._schema.arguments), args, strict=False))
        written = [
            (given | kwargs).get(own.name)
            for own in operator._schema.arguments
            if own.alias_info and own.alias_info.is_write
        ]
        reshapes = torch.Tag.inplace_view in operator.tags
        for tensor in [] if reshapes else strided_tensors(written):
            storage = tensor.untyped_storage()
            if (address := storage.data_ptr()) not in self._own and address not in self._before:
                self._before[address] = storage, storage.clone()
        result = operator(*args, **kwargs)
        inputs = {t.untyped_storage().data_ptr() for t in strided_tensors((args, kwargs))}
        made = [t for t in strided_tensors(result) if t.untyped_storage().data_ptr() not in inputs]
        self._own |= {t.untyped_storage().data_ptr(): t.untyped_storage() for t in made}
        if any(t.nbytes > _LARGE for t in made) and psutil.virtual_memory().available < _LEAST_FREE:
            raise LaunchError(
                "the recorded graphs do not fit in memory",
                "lower --max-running-requests or --speculative-hspark-max-chain",
            )
        if made or (written and not reshapes) or operator.namespace == _COLLECTIVES:
            pinned = tree_map_only(Tensor, self._by_address, (args, kwargs, made))
            self._calls.append(_Call(operator, *pinned))
        return result

    def _by_address(self, tensor: Tensor) -> Tensor:
        """A view that keeps neither `tensor` nor its memory alive."""
        if tensor.is_mkldnn or not tensor.numel():
            return tensor
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in self._own:
            self._borrowed[address] = ref(storage), f"a {tensor.dtype} {list(tensor.shape)}"
        raw = torch._C._construct_storage_from_data_pointer(
            address, tensor.device, storage.nbytes()
        )
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())
