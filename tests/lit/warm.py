"""Runs lit's commands as forks of one process that has done the imports already.

A cold opt-tool spends nearly all of its time importing. `start` writes stand-ins for the commands,
which hand their arguments, environment and standard streams to that process.
"""

import atexit
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from importlib import import_module, metadata
from pathlib import Path

COMMANDS = ("opt-tool", "filecheck")

STAND_IN = """#!/bin/sh
exec "{python}" -I -S -c '
import json, os, socket, sys
link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
socket.send_fds(link, [b"."], [0, 1, 2])
link.sendall(json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)]).encode())
link.shutdown(socket.SHUT_WR)
sys.exit(int(link.recv(8) or 70))
' "{address}" {command} "$@"
"""


def start(environment):
    """Return a folder of stand-ins. They work until this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="lit-"))
    atexit.register(shutil.rmtree, folder)
    address = str(folder / "socket")
    for command in COMMANDS:
        text = STAND_IN.format(python=sys.executable, address=address, command=command)
        (folder / command).write_text(text)
        (folder / command).chmod(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(128)
        arguments = [sys.executable, __file__, str(listener.fileno()), str(os.getpid())]
        server = subprocess.Popen(arguments, env=environment, pass_fds=[listener.fileno()])
    atexit.register(server.terminate)
    return str(folder)


def serve(listener, parent):
    scripts = metadata.entry_points(group="console_scripts")
    mains = {command: scripts[command].load() for command in COMMANDS}
    for module in ("api.opt_tool", "dialects.tensor", "passes.canonicalize"):
        import_module(f"meshwright.{module}")
    runpy.run_path(str(Path(__file__).parents[1] / "rule_coverage.py"))["record"]()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(1)
    while os.getppid() == parent:
        try:
            link, _ = listener.accept()
        except TimeoutError:
            continue
        with link:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                link.sendall(b"%d" % run(link, mains))
                os._exit(0)


def run(link, mains):
    for target, stream in enumerate(socket.recv_fds(link, 1, 3)[1]):
        os.dup2(stream, target)
        os.close(stream)
    sys.argv, folder, environment = json.load(link.makefile())
    os.chdir(folder)
    os.environ.update(environment)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    try:
        status = mains[sys.argv[0]]()
    except SystemExit as stop:
        status = stop.code
    except Exception:
        traceback.print_exc()
        status = 70
    sys.stdout.flush()
    sys.stderr.flush()
    return status or 0


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
