"""opt-tool in this process, which spares a second of start-up."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from meshwright.api import opt_tool as command


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def opt_tool(*arguments, stdin=""):
    out, err = io.StringIO(), io.StringIO()
    given = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    with redirect_stdout(out), redirect_stderr(err), mock.patch("sys.stdin", given):
        status = command.opt_tool([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())
