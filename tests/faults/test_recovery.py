"""How soon a fleet recovers, and that it keeps nothing of those who have left."""

import threading
import time

import pytest

from tests.rigs import MAPPED, TCP, NodeHost, emulated, pulls_exactly
from tests.support import eventually, free_port, frozen, resources

_RIGS = {
    "local": MAPPED,
    "packed": TCP.with_settings(route="packed"),
    "datadist": emulated().with_settings(timeout_s=4),
}


def _hold_reads_back(host):
    """From now on a pull claims its lease, and then waits as if in a queue."""
    store, read = host.node._agent.store, host.node._agent.store.read
    host.has_claimed, host.may_read = threading.Event(), threading.Event()
    store.read = lambda *args: (host.has_claimed.set(), host.may_read.wait(120), read(*args))[-1]


def _await_claim(host):
    return host.has_claimed.wait(30)


def _let_it_read(host):
    host.may_read.set()


def _queued_pull(producer, consumer):
    consumer.run(_hold_reads_back)
    ticket = producer.offer([3])
    consumer.start_pulls((ticket, [4]))
    assert consumer.run(_await_claim)
    return ticket


@pytest.mark.slow
def test_a_killed_readers_blocks_are_free_within_ten_seconds_by_default(spawn):
    producer, consumer = spawn(NodeHost, TCP), spawn(NodeHost, TCP)
    ticket = _queued_pull(producer, consumer)
    assert not producer.wait(ticket, 2.4)  # so that it dies just after a renewal, which is the worst case
    consumer.kill()
    assert producer.wait(ticket, 10)


def test_a_pull_queued_for_five_terms_still_gets_its_blocks(spawn):
    producer, consumer = spawn(NodeHost, TCP, lease_s=1), spawn(NodeHost, TCP)
    expected = consumer.snapshot().after_pulling(producer.snapshot(), [3], [4])
    ticket = _queued_pull(producer, consumer)
    assert not producer.wait(ticket, 5)
    consumer.run(_let_it_read)
    assert consumer.finish_pulls() == [None]
    assert consumer.snapshot() == expected


def test_a_claim_that_got_no_answer_does_not_outlast_the_next_try(spawn):
    producer, consumer = spawn(NodeHost, TCP, lease_s=60), spawn(NodeHost, TCP, timeout_s=1)
    assert pulls_exactly(producer, consumer)
    ticket = producer.offer(list(range(8)))
    with frozen(producer):
        consumer.start_pulls((ticket, list(range(8))))
        assert consumer.finish_pulls() != [None]
    consumer.pull(ticket, list(range(8)))
    assert producer.wait(ticket, 10)


@pytest.mark.parametrize("rig", [TCP, *_RIGS.values()], ids=["tcp", *_RIGS])
def test_the_very_first_pull_after_a_restart_succeeds(spawn, rig):
    port, consumer = free_port(), spawn(NodeHost, rig, device=1)
    for _ in range(3):
        producer = spawn(NodeHost, rig, port=port)
        assert pulls_exactly(producer, consumer)
        producer.kill()


@pytest.mark.parametrize(
    "rig", [TCP, *(pytest.param(rig, marks=pytest.mark.slow) for rig in _RIGS.values())], ids=["tcp", *_RIGS]
)
def test_a_fleet_grows_and_shrinks_under_load_and_ends_as_it_began(spawn, rig):
    producer, consumer = spawn(NodeHost, rig), spawn(NodeHost, rig, device=1)

    def transfer(producers, consumers):
        for reader in consumers:
            pulls = [(owner.offer([1]), [block]) for block, owner in enumerate(producers)]
            reader.start_pulls(*pulls)
        assert not any(error for reader in consumers for error in reader.finish_pulls())

    def held():
        links = [host.emulator("counters").live_links for host in (producer, consumer) if rig.cann]
        return resources(producer.pid), resources(consumer.pid), links

    transfer([producer], [consumer])
    assert eventually(lambda: not any(host.run(_has_workers) for host in (producer, consumer)))
    # A thread that has ended lingers briefly, and the ends of an idle link connect to hail each other.
    time.sleep(10 if rig.cann else 0.1)
    before = held()
    more = [spawn(NodeHost, rig, device=device) for device in (2, 3, 4)]
    transfer([producer, *more[:2]], [consumer, more[2]])
    assert held() != before
    for leaver in more:
        leaver.kill()
        transfer([producer], [consumer])
    eventually(lambda: held() == before, 30)
    assert held() == before


def _has_workers(host):
    return any(t.name.endswith(("-pull", "-pack", "-unpack", "-fence")) for t in threading.enumerate())
