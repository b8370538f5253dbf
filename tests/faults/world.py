"""Real TransferAgents on a clock, a network and a scheduler that move only when a test says so."""

import secrets
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from ascend_kv.base.executor import KeyedExecutor, settle
from ascend_kv.base.net import Address
from ascend_kv.base.settings import TRANSPORTS
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Caller, Endpoint
from ascend_kv.control.server import NotYet
from ascend_kv.errors import DeadlineError, KVError, LeaseError, PeerError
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
        self.confirmed_by_stores = 0
        self.endpoints, self.transports = {}, {}
        self._tasks = []
        _replace_everywhere(patch, Endpoint, partial(_Endpoint, self))
        _replace_everywhere(patch, Caller, partial(_Endpoint, self))
        _replace_everywhere(patch, KeyedExecutor, partial(_Executor, self))
        patch.setitem(TRANSPORTS, "model", f"{__name__}:Transport")
        patch.setitem(TRANSPORTS, "two-sided model", f"{__name__}:TwoSidedTransport")
        patch.setattr(Transport, "world", self)
        patch.setattr(LeaseTable.__init__, "__defaults__", (lambda: self.now,))
        patch.setattr(client, "time", SimpleNamespace(monotonic=lambda: self.now))
        for name in ("result", "exception"):
            patch.setattr(Future, name, _pausing(getattr(Future, name)))

    def spawn(self, work, is_ready):
        self._tasks.append(Task(work, is_ready))

    def runnable(self):
        self._tasks = [task for task in self._tasks if not task.has_ended]
        return [task for task in self._tasks if task.is_ready()]

    def move(self):
        """Does what a healthy machine would do next. Returns whether there was anything."""
        if tasks := self.runnable():
            tasks[0].step()
        elif self.packets:
            self.packets.pop(0)()
        else:
            return False
        return True

    def advance(self, seconds):
        self.now += seconds
        for endpoint in self.endpoints.values():
            endpoint.tick()


def _replace_everywhere(patch, original, stand_in):
    """By identity, so that no move or rename can leave the real one in use."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("ascend_kv.", "benchmarks.")):
            for alias in [alias for alias, value in vars(module).items() if value is original]:
                patch.setattr(module, alias, stand_in)


def _pausing(wait):
    def pause_until_done(future, timeout=None):
        if isinstance(task := threading.current_thread(), Task) and not future.done():
            task.pause(future.done)
        return wait(future, timeout)

    return pause_until_done


class _Executor:
    def __init__(self, world, name, width, *natively):
        self._world, self._width, self._lanes = world, width, defaultdict(list)

    def submit(self, key, work, head_start=()):
        future, lane = Future(), self._lanes[key]
        has_begun = head_start and len(lane) < self._width and future.set_running_or_notify_cancel()

        def run():
            if has_begun or future.set_running_or_notify_cancel():
                settle(future, work)
            lane.remove(future)

        lane.append(future)
        self._world.spawn(run, lambda: future in lane[: self._width])
        return future

    def close(self):
        pass


class _Endpoint:
    """Stands for the loop, the client and the server. Messages are really encoded."""

    def __init__(self, world, settings, also_at=()):
        self._world, self.settings = world, settings
        self.boot, self.address = secrets.token_hex(16), Address("127.0.0.1", len(world.endpoints) + 1)
        self.loop = self.server = world.endpoints[self.address] = self
        self.is_cut_off = False
        self._periodic, self._handlers, self._deadlines = [], {}, {}
        self._timers, self._parked = [], defaultdict(list)

    def every(self, period_s, callback):
        self._periodic.append(callback)

    def after(self, delay_s, callback):
        self._timers.append(callback)  # until the next tick

    def post(self, callback):
        self._world.packets.append(callback)

    def wake(self, topic):
        self._world.packets += self._parked.pop(topic, [])

    def handle(self, kind, handler):
        self._handlers[kind] = handler

    def call(self, address, body, expected=None, wait_s=0):
        answer = Future()
        self._deadlines[answer] = self._world.now + max(self.settings.timeout_s, wait_s + 1)
        callee = self._world.endpoints[address]

        def hear(frame):
            if self._deadlines.pop(answer, None):
                settle(answer, partial(wire.decode(frame, wire.Reply).outcome, expected))

        def reply(done):
            frame = wire.reply_to(wire.Request(wire.VERSION, 0), done.exception() or done.result())
            self._send(partial(hear, frame))

        self._send(lambda: callee._answer(type(body), wire.encode(body), wait_s).add_done_callback(reply))
        return answer

    def tick(self):
        for answer in [answer for answer, deadline in self._deadlines.items() if deadline < self._world.now]:
            del self._deadlines[answer]
            answer.set_exception(DeadlineError("the peer did not answer"))
        timers, self._timers = self._timers, []
        for topic in list(self._parked):
            self.wake(topic)
        for callback in (*self._periodic, *timers):
            callback()

    def close(self):
        pass

    def _send(self, packet):
        if not self.is_cut_off:
            self._world.packets.append(packet)

    def _answer(self, kind, data, wait_s):
        answer, deadline = Future(), self._world.now + wait_s

        def give(value):
            (answer.set_exception if isinstance(value, Exception) else answer.set_result)(value)

        def attempt():
            if answer.done():  # the network has repeated a wake-up
                return
            try:
                value = self._handlers[kind](wire.decode(data, kind))
            except KVError as error:
                value = error
            if isinstance(value, Future):
                value.add_done_callback(lambda done: settle(answer, done.result))
            elif isinstance(value, NotYet) and self._world.now < deadline:
                self._parked[value.topic].append(attempt)
            else:
                give(value.otherwise if isinstance(value, NotYet) else value)

        attempt()
        return answer


class Transport:
    """One-sided, as a mapping and LLMDataDist are: nothing but the protocol guards a read."""

    name = "model"

    world = None

    def __init__(self, endpoint, caches, arena):
        self._world, self.connection_info, self.admitted = self.world, {}, set()
        self._memory = Memory(caches.tensors + arena.tensors, None)
        self.world.transports[endpoint.boot] = self

    @staticmethod
    def buffer_device(preferred):
        return None

    def grant_access(self, key, blocks_by_group):
        self.admitted.add(key)

    def revoke_access(self, key):
        self.admitted.discard(key)

    def link(self, metadata):
        return self._world.transports[metadata.boot]

    def read(self, key, plan, into):
        for copy in plan:
            for at in range(len(copy.src_blocks)):
                self.cross_the_link()
                one = copy._replace(
                    src_blocks=copy.src_blocks[at, None], dst_blocks=copy.dst_blocks[at, None]
                )
                _native.copy([one], self._memory.regions, into.regions, 1)

    def cross_the_link(self):
        threading.current_thread().pause()
        if self._world.link_breaks:
            self._world.link_breaks = False
            raise PeerError("the link broke")

    def _nothing(self, *_):
        pass

    why_not_direct = prefers_packed = interrupt = close = _nothing


class TwoSidedTransport(Transport):
    """Takes claims and confirms reads as csrc/responder.cpp does, in the same table. Reads are mapped."""

    confirms, takes_orders = True, False

    def __init__(self, *args):
        super().__init__(*args)
        self.grants = {}

    def listen(self, on_release, on_order):
        self.on_release = on_release

    def grant_access(self, key, blocks_by_group, receipt=None, leases=None, lease_id=""):
        super().grant_access(key, blocks_by_group)
        self.grants[key] = SimpleNamespace(blocks=blocks_by_group, leases=leases, id=lease_id, claims=0)

    def find_link(self, boot):
        return self._world.transports[boot]

    def prepare(self, key, receipt, parts, is_packed, into, claimant):
        return _Transfer(self, key, [copy for part in parts for copy in part], into, claimant)

    def find(self, key):
        if key not in self.admitted:
            raise LeaseError("the store holds no such lease")
        return self.grants[key]


class _Transfer:
    """Each request, and each reply, can be overtaken or lost."""

    size = began_at = 0
    has_read = False

    def __init__(self, store, key, plan, into, claimant):
        self._store, self._key, self._plan, self._claimant = store, key, plan, claimant
        self._into = SimpleNamespace(regions=into)

    def finish(self):
        store, plan, claimant = self._store, self._plan, self._claimant
        if claimant:
            store.cross_the_link()
            grant = store.find(self._key)
            grant.claims += 1
            if grant.claims > 1:
                raise LeaseError("the key has claimed its lease already")
            grant.leases.claim(grant.id, claimant.holder, claimant.name, store.world.now)
            plan = [copy._replace(src_blocks=grant.blocks[0][copy.src_blocks]) for copy in plan]
        store.read(self._key, plan, self._into)
        self.has_read = True
        store.cross_the_link()
        self.confirm()
        store.cross_the_link()
        store.world.confirmed_by_stores += 1

    def confirm(self):
        grant = self._store.find(self._key)
        if self._claimant:
            grant.leases.release(grant.id, self._claimant.holder, self._store.world.now)
            self._store.world.packets.append(self._store.on_release)
