"""How long the worst input for each parser keeps everyone else waiting."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from bench.load.worst_inputs import GROUPS, MIB, OK, POLICIES, Case
from bench.proxies import gateway
from bench.rig import LOOPBACK, Rig, Server, free_port
from bench.table import Figures, Table

_BOUND_MS = 50  # up to 1 MiB, and in proportion beyond
_CROWD_BOUND_MS = 100  # for several senders together
_PROXY_HEADER = b"PROXY UNKNOWN\r\n"
_PROBE = b"GET /probe HTTP/1.1\r\nHost: bench\r\n\r\n"
_PATIENCE = 60


class _Origin:
    """Gives `response` to each request, once that is whole."""

    def __init__(self, rig: Rig) -> None:
        self.response = OK
        self._listener = rig.enter_context(socket.create_server((LOOPBACK, 0)))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while connection := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as reader, contextlib.suppress(OSError):
            while reader.readline():
                lines = iter(lambda: reader.readline().lower().strip(), b"")
                fields = dict(line.partition(b":")[::2] for line in lines)
                reader.read(int(fields.get(b"content-length", 0)))
                if b"transfer-encoding" in fields:
                    while size := int(reader.readline() or b"0", 16):
                        reader.read(size + 2)
                    reader.readline()
                connection.sendall(self.response)


def _send(port: int, data: bytes) -> int:
    """Returns the first status, once the gateway has closed."""

    def write() -> None:
        with contextlib.suppress(OSError):  # it was refused early
            connection.sendall(data)

    with socket.create_connection((LOOPBACK, port), _PATIENCE) as connection:
        writer = threading.Thread(target=write)
        writer.start()
        start = connection.recv(12, socket.MSG_WAITALL)
        with contextlib.suppress(ConnectionError):
            while connection.recv(MIB):
                pass
        writer.join()
    return int(start[9:])


def _cpu_ms(server: Server) -> float:
    return time.clock_gettime(~server.pid << 3 | 2) * 1000  # Linux's id for a process's CPU clock


def _trial(server: Server, port: int, case: Case) -> Figures:
    """Another client asks again and again for a path that the gateway answers by itself."""
    data = (case.preamble or _PROXY_HEADER) + case.request
    waits, holds = [], []
    with (
        socket.create_connection((LOOPBACK, server.port), _PATIENCE) as probe,
        ThreadPoolExecutor(case.senders) as senders,
    ):
        probe.sendall(_PROXY_HEADER + _PROBE)
        probe.recv(4096)
        used = _cpu_ms(server)
        sending = [senders.submit(_send, port, data) for _ in range(case.senders)]
        while not waits or not all(each.done() for each in sending):
            asked_at, before = time.monotonic(), used
            probe.sendall(_PROBE)
            probe.recv(4096)
            waits.append((time.monotonic() - asked_at) * 1000)
            holds.append((used := _cpu_ms(server)) - before)
    status = max(each.result() for each in sending)
    return {"Hold, ms": max(holds), "Wait, ms": max(waits), "Status": status}


def _stalls(cases: Callable[[], Iterator[tuple[str, Case]]], rig: Rig) -> Table:
    origin, admin_port = _Origin(rig), free_port()

    def start(header: str, more: str = "") -> Server:
        server = f'trusted_proxies = "{LOOPBACK}"\nclient_ip_header = "{header}"\n'
        text = f"[server]\nproxy_protocol = true\n{server}{gateway.upstream(origin.port)}{more}"
        config, port = rig.write("gateway.toml", text + POLICIES), free_port()
        command = *gateway.COMMAND, "run", "-c", config, "--listen", f"{LOOPBACK}:{port}"
        return rig.serve(port, *command, pinned=True, greeting=_PROXY_HEADER + _PROBE)

    usual, forwarded = start("X-Forwarded-For", gateway.admin(admin_port)), None
    table = Table(
        "Hold is the most CPU time that the gateway used between two answers to another client."
        " Wait is that client's longest wait.",
        {},
    )
    for name, case in cases():
        server, origin.response = usual, case.response
        if b"\nForwarded:" in case.request:
            server = forwarded = forwarded or start("Forwarded")
        port = admin_port if case.to_admin else server.port
        runs = [_trial(server, port, case) for _ in range(rig.options.rounds)]
        table.rows[name] = row = {key: median(run[key] for run in runs) for key in runs[0]}
        bound = _BOUND_MS if case.senders == 1 else _CROWD_BOUND_MS
        if row["Hold, ms"] > bound * max(1, len(case.request) // MIB) or row["Status"] >= 500:
            table.faults.append(f"{name}: {row['Hold, ms']:.0f} ms, status {row['Status']:.0f}")
    return table


SCENARIOS = {f"worst-{name}": partial(_stalls, cases) for name, cases in GROUPS.items()}
