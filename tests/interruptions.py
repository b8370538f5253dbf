"""Interrupts a reader at an exact point of its pull, through a mailbox or on the pool."""

import os
import signal
import threading
from contextlib import contextmanager
from functools import partial

import psutil

from ascend_kv.core.pull import Pull
from ascend_kv.errors import DeadlineError
from ascend_kv.transports.datadist.library import StatusError
from ascend_kv.transports.datadist.pool import Pool
from tests.support import eventually


@contextmanager
def frozen_in_mid_pull(reader, method, *args):
    """Begins a call, and freezes the reader between its first read and the check that follows."""
    reader.run(_freeze_before_the_next_check)
    reader.begin(method, *args)
    assert eventually(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        if psutil.pid_exists(reader.pid):
            os.kill(reader.pid, signal.SIGCONT)


def _freeze_before_the_next_check(_):
    def freeze():
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    _intercept_the_next_check(lambda call: (freeze(), call())[1])
    _intercept_once(Pool, "pull", lambda call: (call(), freeze())[0], row="data")


def lose_an_answer(_, row="seal"):
    """The next release, or the next pull of that row of the pool, takes effect but seems to time out."""

    def lose(error, call):
        call()
        raise error

    _intercept_the_next_check(partial(lose, DeadlineError("the answer was lost")))
    _intercept_once(Pool, "pull", partial(lose, StatusError("WAIT_PROCESS_TIMEOUT")), row)


def _intercept_the_next_check(around):
    _intercept_once(Pull, "prepare", lambda _: [])  # a prepared pull has no Python at that point
    _intercept_once(Pull, "_check_lease", around)


def _intercept_once(owner, method, around, row=None):
    original = getattr(getattr(owner, method), "original", getattr(owner, method))

    def intercepting(*args, **kwargs):
        call = partial(original, *args, **kwargs)
        if row and not (args[3].startswith(row) and kwargs.get("consume", True)):
            return call()
        setattr(owner, method, original)
        return around(call)

    intercepting.original = original
    setattr(owner, method, intercepting)
