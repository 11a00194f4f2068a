"""The commands' entry points. They prepare the process for the second that imports take."""

from __future__ import annotations

import gc
import signal
from importlib import import_module


def opt_tool() -> None:
    _launch("opt_tool")


def run_tool() -> None:
    _launch("run_tool")


def _launch(command: str) -> None:
    # There is nothing to clean up yet, so Ctrl-C may end the process without a traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()
    module = import_module(f"{__package__}.{command}")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    module.main()
