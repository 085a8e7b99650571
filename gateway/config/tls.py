"""The shape of [server.tls], and the choice among its certificates."""

import ssl
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from cryptography import x509

from gateway.config import values
from gateway.config.endpoints import Listen
from gateway.config.section import Conflict, Section
from gateway.config.values import Many


class Tls(Section):
    listen: Many[Listen]
    cert: Many[values.ReadableFile]
    key: Many[values.ReadableFile]
    redirect: bool = False

    @property
    def files(self) -> list[Path]:
        return [*self.cert, *self.key]

    def context(self) -> ssl.SSLContext:
        """The first certificate's. It switches to another by the name that a client asks for."""
        pairs = list(zip(self.cert, self.key, strict=True))
        if len(pairs) == 1:
            return _context(*pairs)
        names = {pair: set(_names(pair[0])) for pair in pairs}
        shared = cache(_context)
        by_name = {
            name: shared(*(pair for pair in pairs if name in names[pair]))
            for name in set().union(*names.values())
        }
        first = shared(*(pair for pair in pairs if names[pair] == names[pairs[0]]))

        def choose(connection: ssl.SSLObject, asked: str | None, _: object) -> None:
            name = (asked or "").lower().rstrip(".")
            if chosen := by_name.get(name) or by_name.get("*." + name.partition(".")[2]):
                connection.context = chosen

        first.sni_callback = choose
        return first

    def conflicts(self) -> Iterator[Conflict]:
        if len(self.cert) != len(self.key):
            yield ("key",), "give one key for each cert, in the same order"
            return
        for index, (cert, key) in enumerate(zip(self.cert, self.key, strict=True)):
            where = ("cert", index) if len(self.cert) > 1 else ("cert",)
            try:
                _context((cert, key))
                if index and not _names(cert):
                    yield where, "no client could ask for it: it has no DNS name in subjectAltName"
            except OSError:
                yield where, "cert must be a PEM certificate chain, and key its unencrypted PEM key"


def _context(*pairs: tuple[Path, Path]) -> ssl.SSLContext:
    """OpenSSL keeps one certificate for each type of key, and serves one that the client takes."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    for cert, key in reversed(pairs):  # so that the first of a type stays
        context.load_cert_chain(cert, key, password="")  # never a prompt
    return context


def _names(cert: Path) -> list[str]:
    try:
        extensions = x509.load_pem_x509_certificate(cert.read_bytes()).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    except ValueError as error:
        raise OSError(f"{cert} is not a PEM certificate") from error
    return [name.lower() for name in names.get_values_for_type(x509.DNSName)]
