"""Runs state machines whose steps act on real processes."""

import sys
from contextlib import closing
from functools import partial, wraps

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import RuleBasedStateMachine, precondition, run_state_machine_as_test

from ascend_kv.core import mailbox
from ascend_kv.omni import inbox
from ascend_kv.pipe.pool import producer as pool_producer
from ascend_kv.tools.child import Child
from tests import clock

# Sums of these steps stay far from EXPIRY_S, so the real time that a test takes decides nothing.
EXPIRY_S, AGE_S = 10_000, 6_000
STALL_S = 12  # longer than the default lease_s


lengths = pytest.mark.parametrize(
    "length", ["quick", pytest.param("long", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)


def run(machine, length, examples):
    """Runs `machine(processes)`. A long run has ten times the examples, and kills to restart."""
    options = settings(
        max_examples=examples * (10 if length == "long" else 1),
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would take hours
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with closing(Processes(always_kills=length == "long")) as processes:
        run_state_machine_as_test(partial(machine, processes), settings=options)


class Processes:
    """Builds objects in children. It reuses a child whose object was closed, because a new one is slow."""

    def __init__(self, always_kills):
        self._always_kills = always_kills
        self._busy, self._idle = [], []
        self._has_killed = False

    @property
    def may_kill(self):
        """Whether a step may cost a new process. In a quick run, one step of each example may."""
        return self._always_kills or not self._has_killed

    def start(self, factory, *args):
        child = self._idle.pop() if self._idle else Child(_Container, timeout_s=120)
        self._busy.append(child)
        child.build(factory, *args)
        return child

    def stop(self, child):
        """Ends the child's object, which waits for no reader."""
        if self._always_kills:
            self.kill(child)
        else:
            child.close()
            self._busy.remove(child)
            self._idle.append(child)

    def kill(self, child):
        self._has_killed = True
        self._busy.remove(child)
        with child:
            child.kill()

    def stop_all(self):
        for child in self._busy[::-1]:
            self.stop(child)
        self._has_killed = False

    def close(self):
        self._busy += self._idle
        for child in self._busy[:]:
            self.kill(child)


class _Container:
    """Holds one object at a time, in a process whose clock can skip."""

    def __init__(self):
        clock.install()
        mailbox._LINGER_S = pool_producer._LINGER_S = 0
        inbox._RETRY_S = 0.02

    def build(self, factory, *args):
        self._object = factory(*args)

    def __getattr__(self, name):
        return getattr(self._object, name)


class Machine(RuleBasedStateMachine):
    """A state machine whose objects end with each example, once `drain` has checked what they still hold."""

    def __init__(self, processes):
        super().__init__()
        self.processes = processes
        self.last_value = 0
        self.rationed = set()  # the steps taken since the last send

    def next_value(self):
        self.rationed.clear()
        self.last_value += 1
        return self.last_value

    def teardown(self):
        try:
            if not sys.exc_info()[0]:
                self.drain()
        finally:
            self.processes.stop_all()


def once_per_send(step):
    """Rations a rule that is always possible, or a short run would mostly restart and poll empty buffers."""

    @wraps(step)
    def rationed(self, **arguments):
        self.rationed.add(step)
        step(self, **arguments)

    return precondition(lambda self: self.last_value and step not in self.rationed)(rationed)
