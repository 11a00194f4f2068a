"""A progress bar for long steps on a terminal, and lines for a log elsewhere."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import Final

from ..verify.running import Reporter

PATIENCE_SECONDS: Final = 0.5
"""A step that ends sooner shows nothing, and does not pay for importing rich."""
LOG_SECONDS: Final = 10.0


@contextmanager
def progress_bar(
    label: str, *, enabled: bool = True, logs: bool = False
) -> Generator[Reporter | None]:
    """The bar pulses until it is told of bytes done. It leaves nothing on the screen.

    With `logs`, a line is printed now and then where there can be no bar.
    """
    if not enabled or not sys.stderr.isatty():
        yield _lines(label) if logs else None
        return
    finished, counts = threading.Event(), [(0, 0, label)]

    def update(done: int, total: int, part: str = "") -> None:
        counts[0] = done, total, _titled(label, part)

    painter = threading.Thread(target=_paint, args=(label, counts, finished), daemon=True)
    painter.start()
    try:
        yield update
    finally:
        finished.set()
        painter.join()


def _titled(label: str, part: str) -> str:
    return f"{label}: {part}" if part else label


def _lines(label: str) -> Reporter:
    last = time.monotonic()

    def update(done: int, total: int, part: str = "") -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= LOG_SECONDS:
            last = now
            share = f"{done / max(total, 1):.0%} of {total / 1e6:,.0f} MB"
            print(f"{_titled(label, part)}: {share}", file=sys.stderr, flush=True)

    return update


def _paint(label: str, counts: list[tuple[int, int, str]], finished: threading.Event) -> None:
    if finished.wait(PATIENCE_SECONDS):
        return
    from rich import progress
    from rich.console import Console
    from rich.filesize import decimal

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns,
        console=Console(file=sys.stderr),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=None, amount="")
        while not finished.wait(0.1):
            done, total, title = counts[0]
            bar.update(task, description=title)
            amount = f"{decimal(done)} of {decimal(total)}" if total else ""
            bar.update(task, completed=done, total=total or None, amount=amount, refresh=True)
