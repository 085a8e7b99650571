"""The parts of a quota's `breakdown`: what a request's units are reported under."""

from collections.abc import Sequence

from gateway.config.geo import Geo
from gateway.config.sources import DAY, Source
from gateway.http.errors import HttpError
from gateway.identity.caller import Caller
from gateway.rules.extractor import SeveralSubjects
from gateway.rules.sources import extractor

# For each such quota: its place in the plan, its parts' names, and the values of all but the day.
PartValues = list[tuple[int, tuple[str, ...], tuple[str, ...]]]


class Parts:
    def __init__(
        self,
        sources: Sequence[Source],
        key_places: Sequence[Source],
        patterns: Sequence[str],
        geo: Geo,
    ) -> None:
        self.names = tuple(str(source) for source in sources)
        self._extractors = [
            (extractor([source], key_places, patterns, geo=geo), source.kind == "ip")
            for source in sources
            if source != DAY
        ]

    def values(self, caller: Caller) -> tuple[str, ...]:
        """One that is missing or unclear is empty, where a limit would count by the address."""
        values: tuple[str, ...] = ()
        for part, is_address in self._extractors:
            try:
                subject = part.subject(caller)
            except (HttpError, SeveralSubjects):
                subject = ""
            values += (subject if is_address or subject != caller.address.subject else "",)
        return values
