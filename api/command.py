"""What the commands share: exit statuses, and failing without a traceback."""

from __future__ import annotations

import argparse
import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Final, NoReturn, cast

from ..base.errors import MeshwrightError, UsageError
from ..base.plugins import load_plugin, with_plugins
from ..base.staging import TERMINATING_SIGNALS

TRACEBACK_VARIABLE: Final = "MESHWRIGHT_TRACEBACK"
VERSION_HELP: Final = "print the version, and exit"
PLUGIN_FLAG: Final = "--load-plugin"
PLUGIN_HELP: Final = "add the ops, passes and other parts that this registers; may be repeated"


def version_text() -> str:
    """As argparse's `version` action takes it."""
    return f"%(prog)s (Meshwright) {version('meshwright')}"


def load_plugins(arguments: Sequence[str]) -> None:
    """Load the installed plugins, and those that a command line names."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(PLUGIN_FLAG, action="append", nargs="?", default=[])
    with_plugins()
    for plugin in filter(None, parser.parse_known_args(arguments)[0].load_plugin):
        load_plugin(plugin)


def guarded(program: str, body: Callable[[], int]) -> int:
    """The exit status of `body`, with whatever it raises reported in one line."""
    try:
        status = body()
        sys.stdout.flush()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if (status := _interruption_behind(error)) is not None:
            return status
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        print(describe_error(program, error), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return status


def _interruption_behind(error: BaseException | None) -> int | None:
    """The status for a signal that a library turned into an error, as pybind11 does on import."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            return error.code
        error = error.__context__
    return None


def describe_error(program: str, error: Exception) -> str:
    if isinstance(error, MeshwrightError):
        return str(error) if error.place.file else f"{program}: {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or program}: error: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"{program}: error: out of memory"
    detail = " ".join(str(error).split())[:300]
    return (
        f"{program}: internal error: {type(error).__name__}: {detail} "
        f"(set {TRACEBACK_VARIABLE}=1 to see where)"
    )


def run_as_process(main: Callable[[], int], *, unwinds: bool = True) -> NoReturn:
    """Run a command that has the process to itself."""
    if unwinds:  # Termination then acts as Ctrl-C does, so that staged files are removed.
        for each in TERMINATING_SIGNALS:
            if signal.getsignal(each) is not signal.SIG_IGN:  # As nohup leaves SIGHUP.
                signal.signal(each, lambda number, _: sys.exit(128 + number))
    # The IR is UTF-8 in every locale.
    cast("io.TextIOWrapper", sys.stdout).reconfigure(encoding="utf-8")
    status = main()
    try:
        sys.stdout.flush()
    except OSError:  # It has been reported; without this, Python would try again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # Taking the IR apart, object by object, would only delay the exit.
    sys.exit(status)
