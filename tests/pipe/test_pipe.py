"""What a pipe must do on every backend."""

import time

import pytest

from ascend_kv.errors import (
    CapacityError,
    ClosedError,
    DeadlineError,
    DuplicateError,
    LayoutError,
    LeaseError,
)
from tests.pipe.pipes import MAILBOXES, POOLS, TCP, PipePair, desc, fingerprint, key, over, samples
from tests.support import eventually, free_port, resources

MIB_OF_FLOATS = (1, 1 << 18)
everywhere = over(MAILBOXES + POOLS)


@pytest.fixture
def pair(spawn, backend):
    return PipePair(spawn, backend)


@everywhere
def test_any_tensor_arrives_in_order(pair):
    producer, consumer = pair.producer(), pair.consumer()
    producer.send_samples()
    assert consumer.receive_samples() == [fingerprint(tensor) for tensor in samples().values()]


def _has_unread(host):
    return host.pipe.backend.has_unread


@over(POOLS)
def test_the_pool_can_tell_that_a_tensor_is_unread(pair):
    producer, consumer = pair.producer(), pair.consumer()
    producer.send(1, 2)
    for value in (1, 2):
        assert producer.run(_has_unread)
        assert consumer.receive() == [value]
    assert eventually(lambda: not producer.run(_has_unread))


@everywhere
def test_the_consumer_may_start_and_wait_first(pair):
    consumer = pair.consumer()
    consumer.begin("receive", 2)
    pair.producer().send(1, 2)
    assert consumer.finish() == [1, 2]


@everywhere
def test_keys_are_read_in_any_order_and_once(pair):
    producer, consumer = pair.producer(), pair.consumer(timeout_s=0.5)
    for value, its_key in enumerate([key(7, 1), key(7, 2), key(2**64 - 2, 1)]):
        producer.send_keyed(value, its_key)
    with pytest.raises(DuplicateError, match="request 7 of model 1"):
        producer.send_keyed(9, key(7, 1))
    assert consumer.receive_keyed(key(2**64 - 2, 1, producer.cluster_id())) == 2
    assert consumer.receive_keyed(key(7, 2, consumer.cluster_id())) == 1
    assert consumer.receive_keyed(key(7, 1)) == 0
    with pytest.raises(DeadlineError, match="nothing was sent"):
        consumer.receive_keyed(key(7, 1))
    producer.send_keyed(5, key(7, 1))
    assert consumer.receive_keyed(key(7, 1)) == 5


@everywhere
def test_another_layout_is_refused_and_the_tensor_kept(pair):
    producer, consumer = pair.producer(), pair.consumer()
    with pytest.raises(LayoutError, match="its desc"):
        producer.send_keyed(1, key(1), desc((1, 4, 9)))
    producer.send_keyed(1, key(1))
    with pytest.raises(LayoutError, match=r"shape \(1, 4, 8\), but the desc has \(1, 8, 4\)"):
        consumer.receive_keyed(key(1), desc((1, 8, 4)))
    with pytest.raises(LayoutError, match="int32"):
        consumer.receive_keyed(key(1), desc(data_type="DT_INT32"))
    assert consumer.receive_keyed(key(1)) == 1


@everywhere
def test_a_full_buffer_holds_the_sender_back(pair):
    producer, consumer = pair.producer(size=2 << 20, timeout_s=1), pair.consumer()
    with pytest.raises(CapacityError, match="kv_buffer_size"):
        producer.send(0, shape=(3, 1 << 18))
    with pytest.raises(DeadlineError, match="stayed full"):
        producer.send(*range(20), shape=MIB_OF_FLOATS)
    assert consumer.receive(2) == [0, 1]


@everywhere
def test_twenty_tensors_pass_through_room_for_two(pair):
    producer, consumer = pair.producer(size=2 << 20), pair.consumer()
    producer.begin("send", *range(20), shape=MIB_OF_FLOATS)
    assert consumer.receive(20) == list(range(20))
    producer.finish()


@everywhere
def test_unread_tensors_expire_and_the_gap_is_reported(pair):
    producer, consumer = pair.producer(size=2 << 20, expiry_s=1), pair.consumer()
    producer.send(1, 2, shape=(2, 1 << 18))  # the second fits only once the first has expired
    with pytest.raises(LeaseError, match="expired before"):
        consumer.receive()
    assert consumer.receive() == [2]


@everywhere
def test_closing_waits_for_the_reader_and_leaves_nothing(pair):
    both = producer, consumer = pair.producer(), pair.consumer()
    for host in both:
        host.close()
    time.sleep(0.1)  # a joined thread lingers briefly in /proc
    before = [resources(host.pid) for host in both]
    assert [mappings for *_, mappings in before] == [0, 0]
    for host in both:
        host.open()
    producer.send(1, 2, 3)
    producer.begin("close")
    assert consumer.receive(3) == [1, 2, 3]
    for host in both * 2:
        host.close()
    eventually(lambda: [resources(host.pid) for host in both] == before, 2)
    assert [resources(host.pid) for host in both] == before
    with pytest.raises(ClosedError):
        producer.send(1)


@over(MAILBOXES)
def test_tensors_can_go_back_too(pair):
    producer, consumer = pair.producer(), pair.consumer()
    consumer.send(7, 8)
    producer.send(9)
    assert (producer.receive(2), consumer.receive()) == ([7, 8], [9])


@everywhere
def test_two_producers_serve_two_consumers(spawn, backend):
    pairs = [PipePair(spawn, backend, number) for number in range(2)]
    producers, consumers = [pair.producer() for pair in pairs], [pair.consumer() for pair in pairs]
    assert len({host.cluster_id() for host in producers + consumers}) == 4
    for p, (pair, producer) in enumerate(zip(pairs, producers, strict=True)):
        for d, consumer in enumerate(consumers):
            request = f"cmpl-___prefill_addr_127.0.0.1:{pair.port}___decode_addr_127.0.0.1:{d}_{'ab' * 16}-0"
            producer.insert([1, 2, 3], 10 * p + d, f"{request}-0123abcd")
            assert consumer.drop_select([1, 2, 3], f"{request}-9f8e7d6c")[0] == 10 * p + d
            producer.send_keyed(p, key(d))
            assert consumer.receive_keyed(key(d, 0, consumer.cluster_id_at(f"127.0.0.1:{pair.port}"))) == p


@everywhere
def test_a_lookup_needs_the_same_request_and_tokens(pair):
    producer, consumer = pair.producer(), pair.consumer(timeout_s=0.3)
    # These two ids have one Adler-32 sum, which is what vllm-ascend keys by.
    for value, request in [(10, ["aca"]), (20, ["bab"]), (20, ["bab"]), (30, [])]:
        producer.insert([5, 6], value, *request)
    assert consumer.drop_select([5, 7], "aca") == [None] * 3
    assert consumer.drop_select([5, 6], "bab") == [20, 21, 22]
    assert consumer.drop_select([5, 6]) == [30, 31, 32]
    assert consumer.drop_select([5, 6], "aca") == [10, 11, 12]
    assert consumer.drop_select([5, 6], "aca") == [None] * 3


@over([TCP, POOLS[-1]])
def test_an_id_that_names_no_producer_means_the_default_one(pair):
    request = f"___prefill_addr_127.0.0.1:{free_port()}___decode_addr_127.0.0.1:1_{'ab' * 16}"
    pair.producer().insert([1], 4, request)
    assert pair.consumer().drop_select([1], request) == [4, 5, 6]
