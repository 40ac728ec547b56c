"""Progress of a series of trials on a terminal or in a batch log, and its interruption."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from cpulaunch.console import say
from cpulaunch.formatting import clock
from cpulaunch.process import signals

Advance = Callable[[str, float, float], None]


@contextlib.contextmanager
def progress(quiet: bool) -> Iterator[Advance]:
    """Gives `advance(text, share done, seconds left)`: a bar on a terminal, otherwise a line each time."""
    console = Console(stderr=True)
    if quiet or not console.is_terminal:
        yield lambda text, done, left: None if quiet else say(f"{done:4.0%}, ETA {clock(left)}  {text}")
        return
    columns = (BarColumn(20), TextColumn("{task.percentage:3.0f}% ETA {task.fields[left]}"))
    # It is drawn between trials only, so that it takes no CPU time from them.
    label = TextColumn("{task.description}", markup=False)
    with Progress(*columns, label, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("first trial", total=1.0, left="-:--")
        yield lambda text, done, left: bar.update(
            task, description=text[: max(10, console.width - 40)], completed=done, left=clock(left), refresh=True
        )


@contextlib.contextmanager
def ending_like_ctrl_c() -> Iterator[list[int]]:
    """Swallows the signals that end a job once the trials are cleared away. The list gets the signal's number."""
    received: list[int] = []

    def interrupt(number: int) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with signals.handled(signals.STOP, interrupt), contextlib.suppress(KeyboardInterrupt):
        yield received
