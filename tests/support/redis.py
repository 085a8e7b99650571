"""A real redis-server. $REDIS_SERVER names another build, such as valkey-server."""

import os
import signal
import socket
import subprocess
import time

import redis

from tests.support.network import Network
from tests.support.waiting import PATIENCE, free_port


class RedisServer:
    def __init__(self, folder, *arguments, port=None, config=""):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        # On a busy machine Redis may take longer than the default timeout, which is no outage.
        self.toml = f'store.url = "{self.url}"\nstore.timeout = "5s"\n'
        self.networks = []
        self._folder = folder
        self._arguments = arguments
        folder.mkdir(exist_ok=True)
        (folder / "redis.conf").write_text(f'port {self.port}\nbind 127.0.0.1\nsave ""\n{config}\n')

    def start(self):
        self.process = subprocess.Popen(
            [os.environ.get("REDIS_SERVER", "redis-server"), "redis.conf", *self._arguments],
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + PATIENCE
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)

    def call(self, *command, **options):
        with redis.Redis("127.0.0.1", self.port, protocol=2, retry=None, **options) as client:
            return client.execute_command(*command)

    def at_a_distance(self, round_trip=0.0):
        self.networks.append(Network(self.port, round_trip))
        return self.networks[-1]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.kill()
        self.process.wait()
