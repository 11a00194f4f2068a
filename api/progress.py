"""A progress bar for long steps, on a terminal only."""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from typing import Final

from ..lowering.side_file import Progress

PATIENCE_SECONDS: Final = 0.5
"""A step that ends sooner shows nothing, and does not pay for importing rich."""


@contextmanager
def progress_bar(label: str, *, enabled: bool = True) -> Generator[Progress | None]:
    """The bar pulses until it is told of bytes written. It leaves nothing on the screen."""
    if not enabled or not sys.stderr.isatty():
        yield None
        return
    finished, counts = threading.Event(), [0, 0]

    def update(done: int, total: int) -> None:
        counts[:] = done, total

    painter = threading.Thread(target=_paint, args=(label, counts, finished), daemon=True)
    painter.start()
    try:
        yield update
    finally:
        finished.set()
        painter.join()


def _paint(label: str, counts: list[int], finished: threading.Event) -> None:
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
            done, total = counts
            amount = f"{decimal(done)} of {decimal(total)}" if total else ""
            bar.update(task, completed=done, total=total or None, amount=amount, refresh=True)
