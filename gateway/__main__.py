"""The entry point of the `gateway` command."""

import gc
import signal
import sys


def main() -> None:
    # The imports take long enough for a SIGHUP to arrive, which would kill us. Blocked, it waits
    # until the supervisor can reload. Commands that do not serve still end with their terminal.
    if sys.argv[1:2] in (["run"], ["demo"]):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    gc.set_threshold(50_000)  # imports make many objects and little garbage

    from gateway import cli

    cli.main(prog_name="gateway")


if __name__ == "__main__":
    main()
