"""Both connections with no socket: what each makes of some bytes, however they are cut."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

from gateway.addresses import LOOPBACK
from gateway.config.endpoints import Endpoint
from gateway.config.schema import Server
from gateway.downstream.connection import ClientConnection, HttpServer
from gateway.http.errors import ClientError
from gateway.net.watchdog import Watchdog
from gateway.upstream.backend import Backend
from gateway.upstream.connection import UpstreamConnection
from tests.support.mock_transport import MockTransport, Recorder


class Echo:
    """Answers a request with its target and body, once it is whole and `service.open`."""

    def __init__(self, service, connection, request):
        self.service, self.connection, self.request = service, connection, request
        self.body = b""
        self.disconnects = 0

    def start(self):
        if not self.service.open:
            return
        try:
            piece, done = self.connection.take_body()
        except ClientError as error:
            self.fail(error)
            return
        self.body += piece
        if done:
            self.answer(b"%b %b" % (self.request.head.split()[1], self.body))

    on_request_body = start

    def answer(self, text):
        self.connection.end_response(b"<%b%b>" % (text, self.connection.begin_response()))

    def fail(self, error):
        self.answer(b"%d" % error.reply.status)

    def on_client_writable(self):
        pass

    def on_disconnect(self):
        self.disconnects += 1


class EchoService:
    def __init__(self):
        self.open = True
        self.handlers = []

    def handler(self, connection, request):
        self.handlers.append(Echo(self, connection, request))
        return self.handlers[-1]

    def reject(self, reply):
        return b"<%d>" % reply.status


def client_side():
    server, service = HttpServer(Watchdog()), EchoService()
    server.configure(Server(), service)
    connection = ClientConnection(server, -1, LOOPBACK, False)
    return SimpleNamespace(connection=connection, wire=MockTransport(connection), service=service)


def upstream_side(head_only=False):
    connection = UpstreamConnection(Backend("api", Endpoint("127.0.0.1", 1)), Watchdog())
    wire, handler = MockTransport(connection), Recorder()
    connection.send(b"request", handler, 5, head_only)
    return SimpleNamespace(connection=connection, wire=wire, handler=handler)


async def settle():
    """Enough turns of the loop for a pipeline of a dozen requests."""
    for _ in range(16):
        await asyncio.sleep(0)


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


async def served(pieces):
    """What is written to a client that sends these, and whether its connection stays open."""
    client = client_side()
    await client.wire.receive(*pieces)
    await settle()
    # Whether a client still needs inviting depends on when its body arrives.
    return client.wire.written.replace(b"HTTP/1.1 100 Continue\r\n\r\n", b""), not client.wire.ended


async def relayed(pieces, head_only=False):
    """The heads and body of an upstream that sends these and hangs up; None if it is at fault."""
    upstream = upstream_side(head_only)
    await upstream.wire.receive(*pieces)
    upstream.wire.close()
    await settle()
    handler = upstream.handler
    assert handler.done != bool(handler.error)
    if handler.error:
        assert handler.error.reply.status == 502
        return None
    return [head.lines for head in handler.heads], handler.body
