"""Imports the product once, and forks a process for each run of the command.

It is a script, so that nothing of pytest's is in those processes. `forking.py` is its client.
"""

import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import sys


def import_product():
    for name in ("policies", "gateway"):
        for found in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            importlib.import_module(found.name)


def fork_on_request(requests):
    """Returns only in a new process, with the descriptors that came with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def become_command(channel, stdout, stderr):
    """Forks again: the parent stays to report the command's pid, and then its exit status."""
    with open(channel, "rb") as reader:
        request = json.loads(reader.readline())
        if pid := os.fork():
            try:
                os.write(channel, b"%d\n" % pid)
                os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]


if __name__ == "__main__":
    sys.dont_write_bytecode = False  # workers and reloads still start from nothing
    import_product()
    gc.collect()
    gc.freeze()  # or each process would copy every page at its first collection
    become_command(*fork_on_request(socket.socket(fileno=int(sys.argv[1]))))

    from gateway.__main__ import main

    sys.exit(main())
