"""Imports vLLM once, then forks a process for each connection, which builds one object and serves calls."""

import importlib
import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any


def main(address: str, *preloaded: str) -> None:
    for module in preloaded:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(f"{address}.new") as listener:
        Path(listener.address).rename(address)  # so that it appears only once it listens
        while True:
            with listener.accept() as connection:
                if not os.fork():
                    try:
                        os.setsid()
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        _serve(connection)
                    except Exception:  # noqa: BLE001
                        traceback.print_exc()
                    finally:
                        os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    connection.send(os.getpid())
    target: Any = None
    while True:
        # Like a server, an engine steps whenever it has work, called or not.
        while getattr(target, "busy", False) and not connection.poll(0.001):
            target.step()
        name, args, kwargs = connection.recv()
        try:
            if target is None:
                target, value = pkgutil.resolve_name(name)(*args, **kwargs), None
            else:
                value = getattr(target, name)(*args, **kwargs)
        except Exception:  # noqa: BLE001
            connection.send((False, traceback.format_exc()))
        else:
            connection.send((True, value))


if __name__ == "__main__":
    main(*sys.argv[1:])
