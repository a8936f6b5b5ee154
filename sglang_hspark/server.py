"""Runs an SGLang server as a child process, and talks to it."""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import requests

from sglang_hspark.errors import ServerError

LAUNCHER = ("-m", "sglang.launch_server")
LOG_TAIL = 12  # lines
PATIENCE = 60  # seconds, for a question that takes a server no work


class Server(NamedTuple):
    url: str
    http: requests.Session

    def get(self, path: str) -> Any:
        return self._ask("GET", path, timeout=PATIENCE).json()

    def post(self, path: str, **body: Any) -> requests.Response:
        return self._ask("POST", path, json=body, stream=body.get("stream", False))

    def _ask(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            reply = self.http.request(method, self.url + path, **options)
        except requests.RequestException as error:
            raise ServerError(
                f"{self.url}{path} did not answer ({type(error).__name__})"
            ) from error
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
def connect(url: str) -> Iterator[Server]:
    with requests.Session() as http:
        http.trust_env = False  # a proxy would be timed too, and cannot reach our own child
        yield Server(url, http)


@contextmanager
def serve(
    flags: Sequence[str],
    log: Path,
    launcher: Sequence[str] = LAUNCHER,
    env: Mapping[str, str] | None = None,
    popen: Callable[..., psutil.Popen] = psutil.Popen,
) -> Iterator[Server]:
    """A server that is ready for requests, on a free local port. It never outlives the block."""
    with (
        _reserved_port() as port,
        log.open("w") as output,
        connect(f"http://127.0.0.1:{port}") as server,
    ):
        command = [sys.executable, *launcher, *flags, "--host", "127.0.0.1", "--port", str(port)]
        process = popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL:]
                    raise ServerError("\n".join(["the server did not start:", *tail]))
                time.sleep(0.25)
            yield server
        finally:
            kill_tree(process)


@contextmanager
def _reserved_port() -> Iterator[int]:
    """The server binds it only once it has loaded, and by then its own ranks have opened sockets on
    ports that the kernel chose. A port that is bound but not listening is kept from those."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def cause_of(error: Exception) -> str:
    """One line. After a traceback, a server's last words are only that it is shutting down."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [
        line for line in lines if re.match(r"sglang-hspark: |[\w.]+(Error|Exception): ", line)
    ]
    return (causes or lines)[-1]


def kill_tree(process: psutil.Popen) -> None:
    """Returns once all have given back their memory. The next server sizes its own by what it
    finds free on the card, and a large pool takes seconds to release."""
    members: list[psutil.Process] = []
    with suppress(psutil.NoSuchProcess):
        members = [process, *process.children(recursive=True)]
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    limit = time.monotonic() + PATIENCE
    while any(map(_holds_memory, members)) and time.monotonic() < limit:
        time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    """In a container an orphan may stay a zombie for ever, but then it has only one thread."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
