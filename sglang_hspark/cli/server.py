"""Runs an SGLang server as a child process, and talks to it."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import requests

from sglang_hspark.errors import ServerError

LAUNCHER = ("-m", "sglang.launch_server")
LOG_TAIL = 12  # lines


class Server(NamedTuple):
    url: str
    http: requests.Session

    def post(self, path: str, **body: Any) -> requests.Response:
        reply = self.http.post(self.url + path, json=body, stream=body.get("stream", False))
        if not reply.ok:
            raise ServerError(f"{path} answered {reply.status_code}: {reply.text}")
        return reply

    def stream(self, path: str, **body: Any) -> Iterator[dict[str, Any]]:
        with self.post(path, stream=True, **body) as reply:
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise ServerError(f"{path} answered: {event['error']}")
                    yield event

    def is_ready(self) -> bool:
        with suppress(requests.ConnectionError):
            return self.http.get(self.url + "/health").ok
        return False


@contextmanager
def serve(
    flags: Sequence[str],
    log: Path,
    launcher: Sequence[str] = LAUNCHER,
    env: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """A server that is ready for requests, on a free local port. It never outlives the block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *launcher, "--host", "127.0.0.1", "--port", str(port), *flags]
    with log.open("w") as output, requests.Session() as http:
        http.trust_env = False  # no proxy stands between us and our own child
        server = Server(f"http://127.0.0.1:{port}", http)
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL:]
                    raise ServerError("\n".join(["the server did not start:", *tail]))
                time.sleep(0.25)
            yield server
        finally:
            _kill_tree(process)


def _kill_tree(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
