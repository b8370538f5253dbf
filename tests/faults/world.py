"""Real Nodes on a clock, a network and a scheduler that move only when a test says so."""

import secrets
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from ascend_kv.base.executor import settle
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.core import agent, store
from ascend_kv.errors import DeadlineError, PeerError
from ascend_kv.leases import client
from ascend_kv.leases.table import LeaseTable
from ascend_kv.memory import _native
from ascend_kv.memory.tensors import Memory


class Task(threading.Thread):
    """Runs only inside `step`, and until it next pauses."""

    def __init__(self, work, is_ready):
        super().__init__(daemon=True)
        self.work, self.is_ready, self.has_ended = work, is_ready, False
        self.go, self.back = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self.go.acquire()
        try:
            self.work()
        finally:
            self.has_ended = True
            self.back.release()

    def step(self):
        self.go.release()
        assert self.back.acquire(timeout=60), "a task is blocked on something outside the model"

    def pause(self, until=lambda: True):
        self.is_ready = until
        self.back.release()
        self.go.acquire()


class World:
    def __init__(self, patch):
        self.now = 0.0
        self.packets = []  # each delivers itself when it is called
        self.link_breaks = False  # at the next block
        self.endpoints, self.transports = {}, {}
        self._tasks = []
        patch.setattr(agent, "Endpoint", partial(_Endpoint, self))
        patch.setattr(store, "HostTransport", partial(_Transport, self))
        patch.setattr(LeaseTable.__init__, "__defaults__", (lambda: self.now,))
        patch.setattr(client, "time", SimpleNamespace(monotonic=lambda: self.now))
        for name, module in list(sys.modules.items()):
            if name.startswith("ascend_kv.core.") and hasattr(module, "KeyedExecutor"):
                patch.setattr(module, "KeyedExecutor", partial(_Lanes, self))
        for name in ("result", "exception"):
            patch.setattr(Future, name, _pausing(getattr(Future, name)))

    def spawn(self, work, is_ready):
        self._tasks.append(Task(work, is_ready))

    def runnable(self):
        self._tasks = [task for task in self._tasks if not task.has_ended]
        return [task for task in self._tasks if task.is_ready()]

    def advance(self, seconds):
        self.now += seconds
        for endpoint in self.endpoints.values():
            endpoint.tick()


def _pausing(wait):
    def pause_until_done(future, timeout=None):
        if isinstance(task := threading.current_thread(), Task) and not future.done():
            task.pause(future.done)
        return wait(future, timeout)

    return pause_until_done


class _Lanes:
    def __init__(self, world, name, width):
        self._world, self._width, self._lanes = world, width, defaultdict(list)

    def submit(self, key, work):
        future, lane = Future(), self._lanes[key]

        def run():
            if future.set_running_or_notify_cancel():
                settle(future, work)
            lane.remove(future)

        lane.append(future)
        self._world.spawn(run, lambda: future in lane[: self._width])
        return future

    def close(self):
        pass


class _Endpoint:
    """Stands for the loop, the client and the server. Messages are really encoded."""

    def __init__(self, world, settings, also_at):
        self._world, self.settings = world, settings
        self.boot, self.address = secrets.token_hex(16), Address("127.0.0.1", len(world.endpoints) + 1)
        self.loop = self.server = world.endpoints[self.address] = self
        self.is_cut_off = False
        self._periodic, self._handlers, self._deadlines = [], {}, {}

    def every(self, period_s, callback):
        self._periodic.append(callback)

    def handle(self, kind, handler):
        self._handlers[kind] = handler

    def call(self, address, body, expected=None, wait_s=0):
        answer = Future()
        self._deadlines[answer] = self._world.now + self.settings.timeout_s
        callee = self._world.endpoints[address]

        def hear(frame):
            if self._deadlines.pop(answer, None):
                settle(answer, partial(wire.decode(frame, wire.Reply).outcome, expected))

        def reply(done):
            frame = wire.reply_to(wire.Request(wire.VERSION, 0), done.exception() or done.result())
            self._send(partial(hear, frame))

        self._send(lambda: callee._answer(type(body), wire.encode(body)).add_done_callback(reply))
        return answer

    def tick(self):
        for answer in [answer for answer, deadline in self._deadlines.items() if deadline < self._world.now]:
            del self._deadlines[answer]
            answer.set_exception(DeadlineError("the peer did not answer"))
        for callback in self._periodic:
            callback()

    def close(self):
        pass

    def _send(self, packet):
        if not self.is_cut_off:
            self._world.packets.append(packet)

    def _answer(self, kind, data):
        outcome = Future()
        settle(outcome, lambda: self._handlers[kind](wire.decode(data, kind)))
        return (
            outcome.result() if not outcome.exception() and isinstance(outcome.result(), Future) else outcome
        )


class _Transport:
    """One-sided, as a mapping and LLMDataDist are: nothing but the protocol guards a read."""

    name = "model"

    def __init__(self, world, endpoint, caches, arena):
        self._world, self.connection_info, self.admitted = world, {}, set()
        self._memory = Memory(caches.tensors + arena.tensors, None)
        world.transports[endpoint.boot] = self

    def grant_access(self, key, blocks):
        self.admitted.add(key)

    def revoke_access(self, key):
        self.admitted.discard(key)

    def link(self, card):
        return self._world.transports[card.boot]

    def read(self, key, plan, into):
        for copy in plan:
            for at in range(len(copy.src_blocks)):
                threading.current_thread().pause()
                if self._world.link_breaks:
                    self._world.link_breaks = False
                    raise PeerError("the link broke")
                one = copy._replace(
                    src_blocks=copy.src_blocks[at, None], dst_blocks=copy.dst_blocks[at, None]
                )
                _native.copy([one], self._memory.regions, into.regions, 1)

    def _nothing(self, *_):
        pass

    why_not_direct = prefers_packed = interrupt = close = _nothing
