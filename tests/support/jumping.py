"""An event loop whose clock jumps to the next timer, so that waiting takes no time."""

import asyncio
import functools
import inspect
import selectors

from policies.model import SECOND
from tests.support.stores import EPOCH


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        assert timeout is not None, "everything waits for something else"
        self.now += timeout
        return []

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
