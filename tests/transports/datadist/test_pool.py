"""What is particular to the pipe on LLMDataDist's own pool, on the emulator."""

import pytest

from ascend_kv import Node
from ascend_kv.errors import ConfigError, DeadlineError, KVError
from tests.pipe.pipes import POOLS, PipePair, key, over, pool
from tests.support import eventually


@pytest.fixture
def pair(spawn):
    return PipePair(spawn, pool())


def test_without_the_synchronisation_nothing_good_arrives(pair):
    producer, consumer = pair.producer(), pair.consumer()
    producer.take_out_synchronisation()
    producer.send_keyed(1, key(1))
    with pytest.raises(KVError, match="read before it was written"):
        consumer.receive_keyed(key(1))


def test_a_waiting_consumer_never_sees_a_key_that_is_being_written(pair):
    producer, consumer = pair.producer(), pair.consumer()
    consumer.begin("receive_keyed", key(1))
    producer.emulator("delay", "synchronize", 0.5, 2)
    producer.send_keyed(4, key(1))
    assert consumer.finish() == 4


def test_unpulled_keys_expire_and_pulled_ones_free_both_pools(pair):
    producer, consumer = pair.producer(expiry_s=1), pair.consumer()
    at_rest = producer.emulator("counters").pool_bytes
    for request in range(3):
        producer.send_keyed(request, key(request))
    assert consumer.receive_keyed(key(1)) == 1
    assert producer.emulator("counters").pool_bytes > at_rest
    assert consumer.emulator("counters").pool_bytes == 0
    assert eventually(lambda: producer.emulator("counters").pool_bytes == at_rest)


@over(POOLS)
def test_failed_links_and_pulls_are_retried(spawn, backend):
    pair = PipePair(spawn, backend)
    producer, consumer = pair.producer(), pair.consumer()
    consumer.emulator("inject", "link_clusters", "LINK_FAILED", 3)
    consumer.emulator("inject", "pull_cache", "WAIT_PROCESS_TIMEOUT")
    producer.emulator("inject", "allocate_cache", "DEVICE_OUT_OF_MEMORY", 2)
    producer.send(1)
    assert consumer.receive() == [1]
    assert consumer.emulator("counters").links_made == 2
    consumer.close()
    assert producer.emulator("counters").live_links == 0


def test_a_missing_producer_is_named_with_the_remedy(pair):
    with pytest.raises(DeadlineError, match=r"LINK_FAILED.*198\.51\.100\.20.*198\.51\.100\.10.*hccn_tool"):
        pair.consumer(timeout_s=0.3).receive()


def test_a_restarted_consumer_links_again(pair):
    producer = pair.producer()
    for value in range(2):
        consumer = pair.consumer()
        producer.send_keyed(value, key(value))
        assert consumer.receive_keyed(key(value)) == value
        consumer.kill()


def _open_a_node(_):
    Node(transport="datadist", staging_bytes=1 << 20).close()
    return True


def test_the_pool_cannot_share_its_process(pair):
    producer = pair.producer()
    with pytest.raises(ConfigError, match="one instance a process"):
        producer.run(_open_a_node)
    producer.close()
    assert producer.run(_open_a_node)
