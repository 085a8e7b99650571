"""An event loop whose clock jumps to the next timer, so that waiting takes no time."""

import asyncio
import functools
import inspect
import selectors
import threading

from policies.model import SECOND
from tests.support.stores import EPOCH
from tests.support.waiting import PATIENCE


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        self.woken = threading.Event()
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        if timeout is None:  # only a thread can end this wait
            assert self.woken.wait(PATIENCE), "everything waits for something else"
            self.woken.clear()
        self.now += timeout or 0
        return []

    def call_soon_threadsafe(self, *call, **options):
        handle = super().call_soon_threadsafe(*call, **options)
        self.woken.set()
        return handle

    def time(self):
        return self.now

    def wall_clock(self):
        return EPOCH + round(self.now * SECOND)


def on_a_jumping_loop(scene):
    """Makes a decorator for async tests. Their first argument is `scene(loop)`."""

    def decorate(test):
        def run(**parameters):
            faults = []
            with asyncio.Runner(loop_factory=JumpingLoop) as runner:
                runner.get_loop().set_exception_handler(lambda _, fault: faults.append(fault))
                runner.run(test(scene(runner.get_loop()), **parameters))
            assert not faults

        run.__signature__ = inspect.signature(functools.partial(test, None))
        return run

    return decorate
