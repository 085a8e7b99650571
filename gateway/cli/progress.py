"""A progress bar for a long transfer, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(title: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Gives a function that takes `advance`, `completed` or `total`."""
    with Progress(
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # so that output appears above the bar
        disable=not sys.stderr.isatty(),
    ) as progress:
        yield partial(progress.update, progress.add_task(title, total=total))
