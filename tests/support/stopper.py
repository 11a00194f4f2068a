"""A script that runs a command many times, and stops each run in a given way.

`stopper.py 'opt_tool ARGUMENTS'` reads trials from standard input, as `[[way, when, share], ...]`,
and prints each one's exit status. A run finds a copy of the folder `old` as `out`, and leaves that
as `trial0`, `trial1` and so on. A first run, which nothing stops, leaves `new`.

The way is the name of a signal, "no space" or "size limit". `share` says how far the run has come,
in what `when` names: its "time", the "steps" that touch the hidden folder, or its "renames".
"""

import atexit
import errno
import importlib
import json
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

EVENTS = {
    "steps": ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"),
    "renames": ("os.rename",),
}


def on_events(kind, action):
    def hook(event, arguments):
        if event in EVENTS[kind] and ".meshwright-" in str(arguments[:2]):
            action(event)

    sys.addaudithook(hook)


def measure():
    log = os.open("events", os.O_WRONLY | os.O_CREAT)
    atexit.register(lambda: Path("modules").write_text(" ".join(sys.modules)))
    on_events("steps", lambda event: os.write(log, f"{event}\n".encode()))


def prepare(way, when, share):
    """Have this process stopped, unless its parent does that by the clock."""
    if way == "size limit":
        limit = int(max(path.stat().st_size for path in Path("new").iterdir()) ** share)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    if when not in EVENTS:
        return
    left = int(share * sum(event in EVENTS[when] for event in Path("events").read_text().split()))

    def count_down(event):
        nonlocal left
        if way == "no space" and event not in ("open", "os.mkdir", "os.rename"):
            return
        if (left := left - 1) != -1:
            return
        if way == "no space":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), signal.Signals[way])

    on_events(when, count_down)


def start(tool, setup, *arguments):
    shutil.copytree("old", "out")
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        setup(*arguments)
        tool.main()
    return child


def finish(child, folder):
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os.rename("out", folder)


def main():
    command, *sys.argv[1:] = sys.argv[1].split()
    tool, trials = importlib.import_module(f"meshwright.api.{command}"), json.load(sys.stdin)
    began = time.monotonic()
    finish(start(tool, measure), "new")
    seconds = time.monotonic() - began
    for index, (way, when, share) in enumerate(trials):
        # Only the clock can stop a run while it imports, so the others need not spend that time.
        for name in Path("modules").read_text().split() if when != "time" else ():
            if name.startswith("meshwright."):
                importlib.import_module(name)
        child = start(tool, prepare, way, when, share)
        if when == "time":
            time.sleep(share * seconds)
            os.kill(child, signal.Signals[way])
        finish(child, f"trial{index}")


if __name__ == "__main__":
    main()
