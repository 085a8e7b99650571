"""Fuzzes the code that reads heads and chunks. It needs atheris.

    python -m tests.fuzz chunked_body|request_head|response_head [-max_total_time=SECONDS]

Put what it finds in tests/gateway/test_framing.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway.downstream", "gateway.http", "gateway.upstream"]):
    from tests.support.framing_checks import CHECKS

_PLACES = 4  # an input's first bytes say where to cut the rest
# Coverage does not reach into llhttp or a regular expression, so these guide it instead.
_WORDS = (
    *(b"\r\n", b"\n", b"\r", b"\0", b"\t", b" ", b":", b",", b";", b"\r\n ", b"\r\n0\r\n"),
    *(b"\r\nContent-Length: 1", b"\r\nTransfer-Encoding: chunked", b"\r\nTransfer-Encoding:"),
    *(b"\r\nConnection: upgrade", b"\r\nProxy-Connection: upgrade", b"\r\nUpgrade: a"),
    *(b"\r\nHost: a", b"\r\nServer: a", b"\r\nContent-Encoding: gzip", b"HTTP/1.0", b"304"),
)


def main():
    program, name, *options = sys.argv
    check = {check.__name__: check for check in CHECKS}[name]
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    for number, seed in enumerate(CHECKS[check]):
        (folder / str(number)).write_bytes(bytes(_PLACES) + seed)
    words = folder / "words"
    words.write_text("".join(f'"\\x{word.hex(" ")}"\n'.replace(" ", "\\x") for word in _WORDS))
    defaults = [
        "-max_total_time=30",
        "-max_len=300",
        f"-dict={words}",
        f"-artifact_prefix={folder}/",
    ]
    atheris.Setup(
        [program, str(folder), *defaults, *options],
        lambda data: check(data[_PLACES:], data[:_PLACES]),
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
