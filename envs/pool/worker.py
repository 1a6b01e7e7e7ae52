"""A host in a process of its own, which may crash or hang and is then replaced."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from envs.errors import EnvironmentFailure, UsageError
from envs.pool.host import Host, Result

BUILD_SECONDS = 600  # building may start a JVM or download a model, on a machine that is starting many
CLOSE_SECONDS = 3


class Worker:
    def __init__(self, env_id: str, env_kwargs: dict[str, Any], timeout: float) -> None:
        if os.name != "posix":
            raise UsageError("--env-workers needs Linux or macOS. On Windows, use WSL or --env-workers 0.")
        self.setup, self.timeout = (env_id, env_kwargs), timeout
        self.process: _Process | None = None
        self.slots: set[int] = set()
        self.deadline: float | None = None  # to leave by, once the pool is closing

    def holds(self, slot: int) -> bool:
        return slot in self.slots

    def call(self, slot: int, function: Callable[..., Result], *args: Any) -> Result:
        if slot not in self.slots:
            self._ask(max(self.timeout, BUILD_SECONDS), slot, id)
        result: Result = self._ask(self.timeout, slot, function, *args)
        return result

    def _ask(self, seconds: float, slot: int, *call: Any) -> Any:
        if self.deadline:
            raise UsageError("The pool is closed.")
        process = self.process = self.process or _Process()
        self.slots.discard(slot)
        try:
            answer = process.ask((self.setup, (slot, *call)), seconds)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            if self.deadline:
                raise UsageError("The pool is closed.") from error
            self.process, self.slots = None, set()
            status, output = process.end(grace=0 if isinstance(error, TimeoutError) else 1)
            hung = f"gave no answer within {seconds:g} seconds (--env-timeout)"
            cause = hung if isinstance(error, TimeoutError) else f"exited with status {status}"
            raise EnvironmentFailure(f"{output}\nThe environment's process {cause}.".strip()) from error
        if isinstance(answer, UsageError):
            raise answer
        self.slots.add(slot)
        return answer

    def hang_up(self) -> None:
        """Tell the process to close its environments and leave, and wake whoever waits for it."""
        self.deadline = self.deadline or time.monotonic() + CLOSE_SECONDS
        if process := self.process:
            with suppress(OSError):
                process.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if process := self.process:
            self.process = None
            process.end(grace=max((self.deadline or 0) - time.monotonic(), 0.01))


class _Process:
    """A fresh interpreter, so that it imports neither torch nor the user's script, in a process group of its own."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.answers = self.socket.makefile("rb")
        self.output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        program = (  # this package is looked for first where it is, since the user may have an `envs` too
            f"import sys; sys.path[:] = [{str(Path(__file__).parents[2])!r}, *sys.argv[1:]]; "
            f"from envs.pool.worker import serve; del sys.path[0]; serve({theirs.fileno()})"
        )
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-c", program, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        # The guard's input ends when the trainer does, even by SIGKILL. It then kills the group: the worker, however
        # stuck, and all that it started.
        guard = ["/bin/sh", "-c", "trap '' HUP TERM; read _; kill -KILL 0"]
        self.guard = subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=self.child.pid)

    def ask(self, request: Any, seconds: float) -> Any:
        self.output.truncate(self.output.seek(0))  # prints matter only if this call fails
        self.socket.settimeout(seconds)
        self.socket.sendall(pickle.dumps(request))
        return pickle.load(self.answers)

    def end(self, grace: float) -> tuple[int, str]:
        """Kill the group. Returns the worker's exit status and the end of what it printed."""
        try:
            self.child.wait(grace)
        except subprocess.TimeoutExpired:
            self.child.send_signal(signal.SIGABRT if grace == 0 else signal.SIGKILL)  # prints where it is stuck
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(1)
        self.guard.communicate()
        self.child.kill()
        with self.socket, self.answers, self.output:
            self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - 4000))
            return self.child.wait(), self.output.read().decode(errors="replace").strip()


def serve(descriptor: int) -> None:
    """The worker's whole life: answer calls until the trainer hangs up."""
    import resource  # POSIX only

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    line = socket.socket(fileno=descriptor)
    line.set_inheritable(False)
    requests = line.makefile("rb")
    setup, call = pickle.load(requests)
    with closing(Host(*setup)) as host, suppress(EOFError, ConnectionError):
        while True:
            try:
                answer = host.call(*call)
            except UsageError as error:
                answer = error
            line.sendall(pickle.dumps(answer))
            _, call = pickle.load(requests)
