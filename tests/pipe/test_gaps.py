"""Whatever was sent and will not arrive is reported to its reader, once."""

import pytest
import torch

from ascend_kv.errors import DeadlineError, GapError, LayoutError
from tests.interruptions import frozen_in_mid_pull, lose_an_answer
from tests.pipe.pipes import MAILBOXES, POOLS, TCP, AgingHost, PipePair, desc, filled, key, over

everywhere = over(MAILBOXES + POOLS)
on_each_backend = over([TCP, POOLS[-1]])


@pytest.fixture
def pair(spawn, backend):
    return PipePair(spawn, backend, host=AgingHost)


def lost(consumer):
    with pytest.raises(GapError) as raised:
        consumer.receive()
    return raised.value.lost


@everywhere
def test_a_restart_is_reported_before_the_new_tensors(pair):
    producer, consumer = pair.producer(), pair.consumer()
    producer.send(0, 1, 2, 3)
    assert consumer.receive(2) == [0, 1]
    producer.kill()
    pair.producer().send(100, 101, 102)
    assert lost(consumer) is None
    assert consumer.receive(3) == [100, 101, 102]


@pytest.mark.slow
@on_each_backend
def test_a_reader_that_has_only_waited_notices_a_restart(pair):
    producer, consumer = pair.producer(), pair.consumer(timeout_s=1)
    with pytest.raises(DeadlineError):
        consumer.receive()
    producer.send(0)
    producer.kill()
    pair.producer()
    assert lost(consumer) is None


@over([TCP])
def test_a_restart_of_the_consumer_is_reported_on_the_way_back(pair):
    producer, consumer = pair.producer(), pair.consumer()
    consumer.send(0, 1)
    assert producer.receive() == [0]
    consumer.kill()
    producer.begin("receive")
    pair.consumer().send(100)
    with pytest.raises(GapError, match="restarted"):
        producer.finish()
    assert producer.receive() == [100]


@everywhere
@pytest.mark.parametrize(
    "count", [260, pytest.param(600, marks=pytest.mark.slow)]
)  # more would be too slow to emulate
def test_any_number_of_expiries_is_one_gap(pair, count):
    producer, consumer = pair.producer(expiry_s=600), pair.consumer()
    producer.send(0)
    assert consumer.receive() == [0]
    producer.send(*range(count))
    producer.age(601)
    producer.send(7, 8)
    assert lost(consumer) == count
    assert consumer.receive(2) == [7, 8]


@on_each_backend
def test_a_restarted_consumer_goes_on_in_order(pair):
    producer = pair.producer()
    producer.send(*range(6))
    for values in ([0], [1, 2, 3], [4, 5]):
        consumer = pair.consumer()
        assert consumer.receive(len(values)) == values
        consumer.kill()


@everywhere
def test_a_tensor_waits_for_a_reader_that_freezes_past_its_lease(pair):
    producer, consumer = pair.producer(lease_s=2, expiry_s=600), pair.consumer()
    producer.send(1, 2)
    with frozen_in_mid_pull(consumer, "receive", 2):
        producer.age(3)
    assert consumer.finish() == [1, 2]


@on_each_backend
def test_a_reader_that_dies_in_mid_pull_leaves_its_tensor_or_a_gap(pair):
    producer, consumer = pair.producer(lease_s=2), pair.consumer()
    producer.send(0, 1, 2)
    assert consumer.receive() == [0]
    with frozen_in_mid_pull(consumer, "receive"):
        consumer.kill()
    producer.age(3)
    successor = pair.consumer()
    if pair.backend in POOLS:  # whose rows are consumed as they are read
        assert lost(successor) == 1
    else:
        assert successor.receive() == [1]
    assert successor.receive() == [2]


@over([TCP])
def test_a_frozen_readers_tensor_goes_to_one_reader_only(pair):
    producer, frozen, other = pair.producer(lease_s=0.4), pair.consumer(), pair.consumer()
    producer.send(1, 2)
    with frozen_in_mid_pull(frozen, "receive"):
        assert other.receive() == [1]
    assert frozen.finish() == [2]


@on_each_backend
def test_a_lost_confirmation_is_reported_without_waiting_for_a_later_tensor(pair):
    producer, consumer = pair.producer(), pair.consumer()
    producer.send(1)
    consumer.run(lose_an_answer)
    assert lost(consumer) == 1
    producer.send(2)
    assert consumer.receive() == [2]


@on_each_backend
def test_a_refused_tensor_that_is_gone_does_not_hide_its_successor(pair):
    producer, consumer = pair.producer(), pair.consumer()
    producer.send_keyed(1, key(1))
    with pytest.raises(LayoutError):
        consumer.receive_keyed(key(1), desc((1, 8, 4)))
    producer.kill()
    pair.producer().send_keyed(2, key(1), desc((1, 8, 4)))
    assert consumer.receive_keyed(key(1), desc((1, 8, 4))) == 2


def _insert(host, token, floats):
    parts = [filled(token, (1, count)) if count else "no tensor" for count in floats]
    host.lookup.insert(torch.tensor([token]), None, *parts)


@everywhere
def test_a_lookup_entry_that_is_not_sent_whole_leaves_nothing(pair):
    producer, consumer = pair.producer(size=4 << 20, timeout_s=0.3), pair.consumer(size=4 << 20)
    producer.run(_insert, 1, [500_000] * 3)
    with pytest.raises(LayoutError):
        producer.run(_insert, 2, [500_000, 500_000, 0])
    producer.run(_insert, 3, [300_000] * 3)
    assert consumer.drop_select([3]) == [3, 3, 3]
