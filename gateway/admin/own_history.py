"""This gateway's summaries, which it keeps in memory and copies to the store."""

import asyncio
import math
from collections.abc import Iterator
from operator import attrgetter

from gateway.admin.summary import Run, Summary
from policies.history.model import Record, Slot

FINEST = 5  # seconds. Its summaries name no subjects, which keeps them small
_DAY = 86_400
# Each step in seconds, and for how long its summaries are kept if `admin.history` allows.
_KEPT_FOR = {FINEST: 900, 60: 7200, 900: _DAY, 3600: 7 * _DAY, _DAY: math.inf}


def steps(history: float) -> dict[int, int]:
    """The steps that this much history needs, finest first, each with how long it is kept."""
    needed = {}
    for step, kept_for in _KEPT_FOR.items():
        needed[step] = int(min(kept_for, max(history, _KEPT_FOR[FINEST])))
        if step > FINEST and kept_for >= history:
            break
    return needed


def slot_at(step: int, time: float) -> Slot:
    return Slot(step, int(time // step * step))


def seconds_left(slot: Slot, kept: dict[int, int], now: float) -> int:
    return math.ceil(slot.end + kept[slot.step] - now) if slot.step in kept else 0


class OwnHistory:
    def __init__(self, run: Run, id: str) -> None:
        self.run = run
        self.id = id  # of the run, in the store
        self.summaries: dict[Slot, Summary] = {}
        self.unstored: set[Slot] = set()
        self._open: dict[int, Slot] = {}  # by step

    def add(self, sample: Summary, time: float, kept: dict[int, int]) -> None:
        for step in kept:
            slot = slot_at(step, time)
            if slot != self._open.get(step):
                self._begin(slot, kept)
            summary = self.summaries.setdefault(slot, Summary())
            summary.add(sample, with_subjects=step > FINEST)
            summary.top.trim()
            self.unstored.add(slot)

    def _begin(self, slot: Slot, kept: dict[int, int]) -> None:
        if (ended := self._open.get(slot.step)) and ended in self.summaries:
            # As the store has it, which bounds the memory, and makes all gateways agree.
            self.summaries[ended] = Summary.decode(self.summaries[ended].encode())
        self._open[slot.step] = slot
        for old in [each for each in self.summaries if seconds_left(each, kept, slot.start) <= 0]:
            del self.summaries[old]
            self.unstored.discard(old)

    def take_unstored(self, kept: dict[int, int], now: float, most: int) -> Iterator[Record]:
        """The newest first, so that a backlog does not hold up the present."""
        for slot in sorted(self.unstored, key=attrgetter("end"), reverse=True)[:most]:
            self.unstored.remove(slot)
            if (left := seconds_left(slot, kept, now)) > 0:
                yield Record(slot, self.id, self.summaries[slot].encode(), left)

    async def forget(self, hashes: set[str]) -> None:
        for slot, summary in list(self.summaries.items()):
            if summary.forget(hashes) and slot in self.summaries:
                self.unstored.add(slot)
            await asyncio.sleep(0)
