"""What Linux knows of a socket and the event loop does not. Elsewhere, the answer is "unknown"."""

import fcntl
import select
import sys
import termios


def unacknowledged(descriptor: int) -> int | None:
    """Bytes written that the peer has yet to take."""
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return None


def hung_up(descriptor: int) -> bool:
    """Whether the peer has closed, even behind data that we have not read."""
    poll = select.poll()
    poll.register(descriptor, getattr(select, "POLLRDHUP", 0))
    return bool(poll.poll(0))
