"""A progress bar of finished runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

Progress = Callable[[int, int], None]


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A function of the runs done and their total. It draws on standard error: in a log, a line for each tenth."""
    from rich import console, progress

    screen = console.Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "runs", progress.TimeRemainingColumn()
    live, tenths = screen.is_terminal or screen.is_jupyter, [0]
    with progress.Progress(*columns, console=screen, transient=True, disable=not live) as bar:
        line = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            bar.update(line, completed=done, total=total)
            if not live and 10 * done // total > tenths[0]:
                tenths[0] = 10 * done // total
                screen.print(f"{done:,} of {total:,} runs", highlight=False)

        yield show
