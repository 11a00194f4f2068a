"""Writes a set of files so that either all of them appear, complete, or nothing changes.

Several files take several renames, and a process can be killed between two. So a journal is
written first, and the next command that uses the folder finishes what the journal lists.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from .errors import MeshwrightError, Place
from .outputs import Outputs

TERMINATING_SIGNALS: Final = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_PREFIX: Final = ".meshwright-"
_NEW, _OLD, _LOCK, _JOURNAL = "new", "old", "lock", "journal"


class StagingFolder:
    """A hidden folder beside the outputs, in which they already have their final names."""

    def __init__(self, output: Path, scratch: Path, outputs: Outputs, flag: str) -> None:
        self.output, self.destination, self._scratch = output, output.parent, scratch
        self._outputs, self._flag = outputs, flag
        self.folder, self._replaced = scratch / _NEW, scratch / _OLD
        self.names: list[str] = []
        self._obsolete: list[str] = []
        self.folder.mkdir()
        self._replaced.mkdir()

    def add(self, name: str) -> Path:
        """Where to write the file `name`. Files are published in the order they were added."""
        self._outputs.claim(self.destination / name, self._flag)
        self.names.append(name)
        return self.folder / name

    def remove(self, name: str) -> None:
        """Delete a file on publishing, before anything else changes."""
        if (self.destination / name).is_file():
            self._outputs.claim(self.destination / name, self._flag)
            self._obsolete.append(name)

    def publish(self, *, flush: bool) -> None:
        self._settle_files(flush)
        # Old files go in reverse order, so that no plan or model ever sees newer files below it.
        old = dict.fromkeys([*self._obsolete, *reversed(self.names)])
        moves = [(self.destination / name, self._replaced / name) for name in old]
        moves = [(source, target) for source, target in moves if os.path.lexists(source)]
        if len(old) == 1:
            moves = []  # One rename replaces one file atomically.
        moves += [(self.folder / name, self.destination / name) for name in self.names]
        done: list[tuple[Path, Path]] = []
        with _uninterrupted():
            if len(moves) > 1:
                self._write_journal(list(old), flush)
            try:
                for source, target in moves:
                    source.replace(target)
                    done.append((source, target))
            except OSError:
                for source, target in reversed(done):
                    target.replace(source)
                raise
            if flush:
                _flush_folder(self.destination)

    def _settle_files(self, flush: bool) -> None:
        """Give each file the access of the one it replaces, or else that of the old output."""
        for name in self.names:
            models = (self.destination / name, self.destination / self.names[-1], self.output)
            with (self.folder / name).open("rb") as file:
                if model := next(filter(os.path.isfile, models), None):
                    _copy_access(model.stat(), file.fileno())
                if flush:
                    os.fsync(file.fileno())

    def _write_journal(self, old: list[str], flush: bool) -> None:
        versions = {name: _version(self.destination / name) for name in old}
        with (self._scratch / _JOURNAL).open("w", encoding="utf-8") as file:
            json.dump({_OLD: versions, _NEW: self.names}, file)
            file.flush()
            if flush:
                os.fsync(file.fileno())
                for folder in (self.folder, self._scratch, self.destination):
                    _flush_folder(folder)


@contextmanager
def staged(
    output: Path, outputs: Outputs | None = None, flag: str = "-o", *, flush: bool = True
) -> Generator[StagingFolder]:
    """A stage for `output` and its companions. An exception discards all that it holds.

    Each file is claimed from `outputs` for `flag`. With `flush`, it reaches the disk before it
    replaces anything.
    """
    destination = output.parent
    made = [path for path in (destination, *destination.parents) if not os.path.exists(path)]
    cleanup = ExitStack()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        recover(destination, discard=True)
        with _uninterrupted():
            scratch = cleanup.enter_context(_scratch_folder(destination))
        yield (stage := StagingFolder(output, scratch, outputs or Outputs(), flag))
        stage.publish(flush=flush)
        for folder in made if flush else ():
            _flush_folder(folder.parent)
    except BrokenPipeError:  # Of a message that was printed meanwhile.
        raise
    except OSError as error:
        is_file = isinstance(error, FileExistsError)
        reason = "a file is in the place of its folder" if is_file else error.strerror or error
        message = f"cannot write: {reason}; nothing was changed"
        raise MeshwrightError(message, Place(str(output))) from None
    finally:
        with _uninterrupted():
            cleanup.close()
            for folder in made:
                with suppress(OSError):  # It is not empty if anything was published.
                    folder.rmdir()


def recover(folder: Path, *, discard: bool = False) -> None:
    """Finish the renames of a command that was killed among them.

    With `discard`, also delete the stages of commands that were killed earlier than that.
    """
    stages: list[Path] = []
    with suppress(OSError, ValueError):
        stages = list(folder.glob(f"{_PREFIX}*"))
    for scratch in stages:
        publishing = os.path.exists(scratch / _JOURNAL)
        if not (publishing or discard):
            continue
        with suppress(OSError):
            scratch.rmdir()  # It is empty before it has a lock, and after.
        with suppress(OSError), (scratch / _LOCK).open("r+b") as lock:
            if not scratch.is_symlink() and scratch.stat().st_uid == os.getuid():
                # A living owner holds the lock. One that is publishing is worth waiting for.
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if publishing else fcntl.LOCK_NB))
                _replay_journal(scratch)
                _delete(scratch)


def _replay_journal(scratch: Path) -> None:
    try:
        journal = json.loads((scratch / _JOURNAL).read_bytes())
    except (FileNotFoundError, ValueError):  # No rename comes before the journal is whole.
        return
    folder, new = scratch.parent, scratch / _NEW
    waiting = os.listdir(new)
    published = {*journal[_NEW]} - {*waiting}
    old = [name for name in journal[_OLD] if name not in published and os.sep not in name]
    if any(_version(folder / name) not in (None, journal[_OLD][name]) for name in old):
        raise FileExistsError  # Someone has put another file there since, which must stay.
    for name in old:
        (folder / name).unlink(missing_ok=True)
    for name in journal[_NEW]:
        if name in waiting:
            (new / name).replace(folder / name)
    _flush_folder(folder)


@contextmanager
def _scratch_folder(destination: Path) -> Generator[Path]:
    """A hidden folder, with a lock that tells `recover` that its owner is alive."""
    while True:  # Until it is locked, another command may take the folder for a dead one's.
        scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=destination))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)  # NFS keeps an open lock.
            try:
                lock = stack.enter_context((scratch / _LOCK).open("wb"))
            except FileNotFoundError:
                continue
            with suppress(OSError):  # Where there are no locks, `recover` gets none either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (scratch / _LOCK).exists():
                stack.callback(_delete, scratch)
                yield scratch
                return


def _delete(scratch: Path) -> None:
    """The journal must not outlast a file that it lists, and no file may outlast the lock."""
    with suppress(OSError):
        (scratch / _JOURNAL).unlink()
    for folder in (scratch / _OLD, scratch / _NEW, scratch):
        shutil.rmtree(folder, ignore_errors=True)


def _version(path: Path) -> list[int] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _copy_access(model: os.stat_result, descriptor: int) -> None:
    for owner in (model.st_uid, -1):  # Only root may give a file away; others keep its group.
        with suppress(OSError):
            os.fchown(descriptor, owner, model.st_gid)
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, stat.S_IMODE(model.st_mode) & 0o777)


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can, and the files themselves are safe.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _uninterrupted() -> Generator[None]:
    """Hold back Ctrl-C and termination until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, *TERMINATING_SIGNALS)
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
