"""Joins and cuts bytes without a needless copy. Compiled, `+` and a slice always make one."""


def joined(first: bytes, second: bytes) -> bytes:
    return first + second if first and second else first or second


def cut(data: bytes, at: int) -> tuple[bytes, bytes]:
    return (data[:at], data[at:]) if len(data) > at else (data, b"")
