"""Runs the command without its imports, which take most of the time of a start.

Each run is a real process, forked from `fork_server.py`, with its own pid, folder, environment,
output, signals and exit status.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

# Variables that the interpreter or a library reads as it loads, which is too early for a fork.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "SSL", "AIOHTTP_", "PROMETHEUS_")


def _pipe_of(text):
    reading, writing = os.pipe()

    def write():
        with contextlib.suppress(BrokenPipeError), open(writing, "w") as pipe:
            pipe.write(text or "")

    threading.Thread(target=write, daemon=True).start()
    return open(reading, "rb")


class ForkServer:
    """Starts at its first use."""

    def __init__(self):
        self.enabled = True
        self._env = dict(os.environ)
        self._lock = threading.Lock()
        self._process = None

    def can_start(self, env):
        changed = {name for name, _ in env.items() ^ self._env.items()}
        return self.enabled and not any(name.startswith(_READ_AT_START) for name in changed)

    def start(self, argv, *, env, stdout, stderr, cwd=".", input=""):
        ours, theirs = socket.socketpair()
        with self._lock, theirs, _pipe_of(input) as stdin:
            if not self._process:
                self._start_server()
            descriptors = [file.fileno() for file in (theirs, stdin, stdout, stderr)]
            socket.send_fds(self._requests, [b"."], descriptors)
        request = {"argv": argv, "cwd": os.path.abspath(cwd), "env": env}
        ours.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
        return Forked(argv, ours)

    def run(self, argv, *, timeout, **options):
        """Like subprocess.run, with the output captured as text."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.start(argv, stdout=stdout, stderr=stderr, **options)
            try:
                status = process.wait(timeout)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(argv, status, stdout.read(), stderr.read())

    def stop(self):
        if self._process:
            self._requests.close()
            self._process.wait()

    def _start_server(self):
        self._requests, theirs = socket.socketpair()
        script = Path(__file__).with_name("fork_server.py")
        with theirs, _pipe_of("") as stdin:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                env=self._env,
                stdin=stdin,
                pass_fds=[theirs.fileno()],
            )


class Forked:
    """The part of subprocess.Popen that needs no pipes."""

    def __init__(self, argv, channel):
        self.args = argv
        self.returncode = None
        self._channel = channel
        self._lock = threading.Lock()
        self.pid = self._read_number()

    def poll(self):
        with self._lock, contextlib.suppress(BlockingIOError):
            if self.returncode is None:
                self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                self.returncode = self._read_number()
                self._channel.close()
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read_number(self):
        with self._channel.makefile("rb", buffering=0) as reader:
            line = reader.readline()
        assert line, "the fork server has ended; see the captured stderr"
        return int(line)


forks = ForkServer()
