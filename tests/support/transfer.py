"""A stand-in for Mooncake's engine, which writes into another server's memory over loopback."""

import ctypes
import sys
from multiprocessing.connection import Client, Listener
from threading import Thread
from types import SimpleNamespace

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

SENDER = "sglang.srt.disaggregation.mooncake.conn.MooncakeKVSender"


class TransferEngine:
    def initialize(self, *_):
        self._listener, self._regions = Listener(("127.0.0.1", 0), backlog=64), []
        Thread(target=self._receive, daemon=True).start()
        return 0

    def get_rpc_port(self):
        return self._listener.address[1]

    def batch_register_memory(self, starts, sizes):
        self._regions += zip(starts, sizes, strict=True)
        return 0

    def batch_transfer_sync_write(self, session, sources, targets, sizes):
        with Client(("127.0.0.1", int(session.rpartition(":")[2]))) as peer:
            peer.send([*zip(targets, map(ctypes.string_at, sources, sizes), strict=True)])
            return peer.recv()

    def _receive(self):
        while True:
            with self._listener.accept() as peer:
                for at, data in peer.recv():
                    assert any(0 <= at - start <= size - len(data) for start, size in self._regions)
                    ctypes.memmove(at, data, len(data))
                peer.send(0)


def install():
    if not torch.cuda.device_count():  # a prefill server would use CUDA's events and pinned memory
        torch.cuda.Event = torch.cpu.Event

        @plugin_hook(f"{SENDER}.__init__", HookType.BEFORE)
        def take_arrays(sender, *args, **kwargs):
            sender.supports_host_tensor_indices = False

    engine = SimpleNamespace(TransferEngine=TransferEngine)
    sys.modules.update({"mooncake": SimpleNamespace(engine=engine), "mooncake.engine": engine})
