"""Writes a set of files so that either all of them appear, complete, or nothing changes."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import MeshwrightError, Place


class StagingFolder:
    """A hidden folder beside the outputs, in which they already have their final names."""

    def __init__(self, destination: Path, scratch: Path) -> None:
        self.destination = destination
        self.folder, self._replaced = scratch / "new", scratch / "old"
        self.names: list[str] = []
        self._obsolete: list[str] = []
        self.folder.mkdir()
        self._replaced.mkdir()

    def add(self, name: str) -> Path:
        """Where to write the file `name`. Files are published in the order they were added."""
        if (self.destination / name).is_dir():
            raise MeshwrightError("cannot write: is a folder", Place(str(self.destination / name)))
        self.names.append(name)
        return self.folder / name

    def remove(self, name: str) -> None:
        """Delete a file on publishing, before anything else changes."""
        if (self.destination / name).is_file():
            self._obsolete.append(name)

    def publish(self) -> None:
        # Old files go in reverse order, so that no plan or model ever sees newer files below it.
        old = [*self._obsolete, *reversed(self.names)]
        moves = [(self.destination / name, self._replaced / name) for name in dict.fromkeys(old)]
        moves = [(source, target) for source, target in moves if os.path.lexists(source)]
        if len(self.names) == 1 and not self._obsolete:
            moves = []  # One rename replaces one file atomically.
        moves += [(self.folder / name, self.destination / name) for name in self.names]
        done: list[tuple[Path, Path]] = []
        with _uninterrupted():
            try:
                for source, target in moves:
                    source.replace(target)
                    done.append((source, target))
            except OSError:
                for source, target in reversed(done):
                    target.replace(source)
                raise


@contextmanager
def staged(output: Path) -> Generator[StagingFolder]:
    """A stage for `output` and its companions. An exception discards all that it holds."""
    destination = output.parent
    made = [folder for folder in (destination, *destination.parents) if not folder.exists()]
    scratch = None
    try:
        destination.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".meshwright-", dir=destination))
        yield (stage := StagingFolder(destination, scratch))
        stage.publish()
    except OSError as error:
        is_file = isinstance(error, FileExistsError)
        reason = "a file is in the place of its folder" if is_file else error.strerror or error
        message = f"cannot write: {reason}; nothing was changed"
        raise MeshwrightError(message, Place(str(output))) from None
    finally:
        with _uninterrupted():
            if scratch is not None:
                shutil.rmtree(scratch, ignore_errors=True)
            for folder in made:
                with suppress(OSError):  # It is not empty if anything was published.
                    folder.rmdir()


@contextmanager
def _uninterrupted() -> Generator[None]:
    """Hold back Ctrl-C and termination until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
