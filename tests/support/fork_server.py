"""Imports the product once, and forks a process for each run of the command.

It is a script, so that nothing of pytest's is in those processes. `forking.py` is its client.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import socket
import sys
from collections import deque


def import_product():
    for name in ("policies", "gateway"):
        for found in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            importlib.import_module(found.name)


class WrittenAtOnce(deque):
    def append(self, line):
        os.write(2, f"{line}\n".encode(errors="replace"))


def unbuffer_log():
    """So that a test which has seen an effect can read all that was logged before it.

    Workers, and a command that is not forked, keep the buffer: there a test must wait for a line.
    """
    from gateway.telemetry import logs

    logs._sink._lines = WrittenAtOnce()


def fork_on_request(requests):
    """Returns only in a new process, with the descriptors that came with its request."""
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def become_command(channel, *streams):
    """Forks again: the parent stays to report the command's pid, and then its exit status."""
    with open(channel, "rb") as reader:
        request = json.loads(reader.readline())
        if pid := os.fork():
            try:
                os.write(channel, b"%d\n" % pid)
                os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]


def exit_without_teardown(statuses):
    """Freeing every module would cost twice as much as starting to serve."""
    if statuses and isinstance(statuses[0], int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


if __name__ == "__main__":
    statuses = []
    atexit.register(exit_without_teardown, statuses)  # the first to be registered runs last
    sys.dont_write_bytecode = False  # workers and reloads still start from nothing
    import_product()
    unbuffer_log()
    gc.collect()
    gc.freeze()  # or each process would copy every page at its first collection
    become_command(*fork_on_request(socket.socket(fileno=int(sys.argv[1]))))

    from gateway.__main__ import main

    try:
        main()
    except SystemExit as ending:
        statuses.append(ending.code)
        raise
