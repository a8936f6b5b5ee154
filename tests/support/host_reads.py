"""Finds host reads of device values on a CPU, where no read would otherwise show.

Each storage is stamped with the newest step that its contents depend on. A tensor from outside
the step counts as current; one made from host data alone has no stamp. Reading anything younger
than two steps would stall a GPU. An operator's insides are opaque, which exempts attention.
"""

import math
import traceback
import weakref
from contextlib import contextmanager

from hspark_patches.cpu import recording
from hspark_patches.cpu.recording import DeviceWatch, strided_tensors


class HostReads(DeviceWatch):
    def __init__(self):
        super().__init__()
        self._stamps = weakref.WeakKeyDictionary()
        self._now = 0
        self._found = []

    @contextmanager
    def step(self):
        """Yields a list, which then holds the step's forbidden reads."""
        self._now, self._found = self._now + 1, []
        with self.watching():
            yield self._found

    def newest(self, tensors):
        stamps = (self._stamps.get(tensor.untyped_storage(), self._now) for tensor in tensors)
        return max(stamps, default=-math.inf)

    def host_read(self, name, tensors):
        if self.newest(tensors) > self._now - 2:
            ours = __file__, recording.__file__
            stack = traceback.extract_stack()
            frames = [f for f in stack if "/torch/" not in f.filename and f.filename not in ours]
            self._found.append(f"{name} at {frames[-1].filename}:{frames[-1].lineno}")

    def operate(self, operator, args, kwargs):
        lifted = operator.overloadpacket.__name__ == "lift_fresh"
        newest = self.newest([] if lifted else strided_tensors((args, kwargs)))
        result = operator(*args, **kwargs)
        if lifted or not operator.is_view:
            self._stamps.update({t.untyped_storage(): newest for t in strided_tensors(result)})
        return result
