"""The shape of [server.tls]."""

import ssl
from collections.abc import Iterator
from pathlib import Path

from gateway.config import values
from gateway.config.section import Conflict, Section
from gateway.config.values import Many


class Tls(Section):
    listen: Many[values.Listen]
    cert: values.ReadableFile
    key: values.ReadableFile

    @property
    def files(self) -> list[Path]:
        return [self.cert, self.key]

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(self.cert, self.key, password="")  # never a prompt
        return context

    def conflicts(self) -> Iterator[Conflict]:
        try:
            self.context()
        except OSError:
            yield ("cert",), "cert must be a PEM certificate chain, and key its unencrypted PEM key"
