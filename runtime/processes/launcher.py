"""Starts a process for each rank on this machine, without MPI, and ends all if one fails."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from typing import Final

from ...base.errors import MeshwrightError
from ...base.staging import TERMINATING_SIGNALS
from . import sockets
from .cores import shares_of_cores
from .wire import Lane

FOLLOWED: Final = 3
"""The exit status of a process that only stopped because another had."""


def launch(command: Sequence[str], ranks: int) -> int:
    """Run `command` once for each rank, and return the job's exit status.

    Messages are those of the process that failed first, or else of rank 0, so each appears once.
    """
    with ThreadPoolExecutor(ranks) as waiters, ExitStack() as running:
        processes: list[subprocess.Popen[bytes]] = []
        lifeline = os.pipe()
        for end in lifeline:
            running.callback(os.close, end)
        for process in _start(command, ranks, lifeline[0]):
            running.callback(_stop, process)
            processes.append(process)
        ends = [waiters.submit(process.communicate) for process in processes]
        speaker = 0
        for rank in map(ends.index, as_completed(ends)):
            if processes[rank].returncode:
                speaker = rank
                if processes[rank].returncode != FOLLOWED:
                    break
    print(ends[speaker].result()[1].decode(errors="replace"), end="", file=sys.stderr)
    status = processes[speaker].returncode
    if status - 128 in (signal.SIGINT, *TERMINATING_SIGNALS):  # It has unwound, in silence.
        status = 128 - status
    if status < 0:
        hint = "; the system does that when memory runs out" * (status == -signal.SIGKILL)
        raise MeshwrightError(f"rank {speaker} was ended by {signal.Signals(-status).name}{hint}")
    return 1 if status == FOLLOWED else status


def _start(command: Sequence[str], ranks: int, lifeline: int) -> Iterator[subprocess.Popen[bytes]]:
    ends: list[list[list[socket.socket]]] = [[[] for _ in range(ranks)] for _ in range(ranks)]
    for rank, cores in enumerate(shares_of_cores(ranks)):
        for other in range(rank + 1, ranks):
            for _ in Lane:
                own, theirs = socket.socketpair()
                ends[rank][other].append(own)
                ends[other][rank].append(theirs)
        descriptors = [[end.fileno() for end in lanes] for lanes in ends[rank]]
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[lifeline, *(each for lanes in descriptors for each in lanes)],
            env={**os.environ, **sockets.environment(descriptors, lifeline)},
        )
        for end in (end for lanes in ends[rank] for end in lanes):
            end.close()
        if cores:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(process.pid, cores)
        yield process


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Termination lets it remove its staged files, but is not noticed inside a library."""
    process.terminate()
    try:
        process.wait(sockets.GRACE)
    except subprocess.TimeoutExpired:
        process.kill()
