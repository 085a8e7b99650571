"""Runs scenarios, and prints their tables as Markdown."""

import argparse
import signal
import sys
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from bench import host

try:
    from bench.proxies.contenders import PEERS
    from bench.rig import Options, Rig
    from bench.suites import (
        capacity,
        closing,
        commands,
        features,
        history,
        llm,
        proxy,
        queue,
        shares,
        soak,
        stalls,
        tenfold,
        website,
    )
    from bench.table import Table
except ModuleNotFoundError as error:
    sys.exit(f"bench: {error.name} is missing; run: pip install -e '.[bench]'")

_SUITES = {
    "proxy": proxy,
    "features": features,
    "history": history,
    "shares": shares,
    "llm": llm,
    "tenfold": tenfold,
    "commands": commands,
    "queue": queue,
    "capacity": capacity,
    "website": website,
    "stalls": stalls,
    "closing": closing,
    "soak": soak,
}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def _parse() -> tuple[dict[str, Callable[[Rig], Table]], Options]:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="\n".join(f"{name}: {' '.join(suite.SCENARIOS)}" for name, suite in _SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="of those below; default all")
    add("--only", nargs="+", metavar="SCENARIO", default=[], help="of those below")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help=" ".join(PEERS))
    add("--rounds", type=_positive, default=3, metavar="N", help="default %(default)s")
    add("--seconds", type=_positive, default=2, metavar="S", help="of one run; default %(default)s")
    add("--subjects", type=_positive, default=1_000_000, metavar="N", help="default a million")
    add("--charts", action="store_true", help="write the charts in docs/")
    add("--access-log", type=Path, metavar="PATH", help="for calm-day, in place of a made-up one")
    given = parser.parse_args()

    def choose(known: dict, wanted: list[str]) -> dict:
        if unknown := [name for name in wanted if name not in known]:
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
        return {name: known[name] for name in wanted or known}

    suites = choose(_SUITES, given.suites).values()
    scenarios = {name: run for suite in suites for name, run in suite.SCENARIOS.items()}
    options = Options(
        given.rounds, given.seconds, given.subjects, given.peers, given.charts, given.access_log
    )
    return choose(scenarios, given.only), options


def _run(name: str, scenario: Callable[[Rig], Table], options: Options) -> bool:
    print(f"### {name}\n", flush=True)
    try:
        with Rig(options) as rig:
            table = scenario(rig)
        print(table, end="\n\n", flush=True)
        faults = table.faults
    except (host.Failure, OSError, HTTPException) as error:
        faults = [str(error)]
    for fault in faults:
        print(f"**Failed:** {fault}\n", flush=True)
    return not faults


def main() -> None:
    scenarios, options = _parse()
    try:
        host.prepare()
    except host.Failure as failure:
        sys.exit(f"bench: {failure}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers stop too
    print(f"{host.describe()}\nMedians of {options.rounds} runs of {options.seconds} s.\n")
    try:
        passed = [_run(name, scenario, options) for name, scenario in scenarios.items()]
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
