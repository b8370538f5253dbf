"""Each release's real code against today's, in both directions."""

import time

import pytest

from tests.connector import processes
from tests.connector.environments import CURRENT
from tests.connector.processes import RemoteError
from tests.connector.trio import CONSUMER, LOADED, PRODUCER, Trio, prompt_of
from tests.proxy.engines import Engine
from tests.proxy.proxies import Proxy
from tests.support import eventually, free_port

from .releases import BOTH_WAYS, TODAY, Nursery, folder_of

pytestmark = [pytest.mark.timeout(600), pytest.mark.parametrize(("one", "other"), BOTH_WAYS)]

SECRET = "shared"


@pytest.fixture(scope="module")
def nurseries(tmp_path_factory):
    started = {}
    yield (
        lambda release: (
            started.get(release)
            or started.setdefault(
                release, Nursery(release, tmp_path_factory.mktemp(release), preloaded=["peers"])
            )
        )
    )
    for nursery in started.values():
        nursery.close()


@pytest.fixture
def start(nurseries, closing):
    def start(release, factory, *args, **kwargs):
        (peer,) = nurseries(release).build(f"peers:{factory}", (args, kwargs))
        closing.callback(peer.kill)
        assert peer.home() == folder_of(release)
        return peer

    return start


@pytest.mark.parametrize(
    "settings",
    [{}, {"transport": "tcp", "secret": SECRET}, {"route": "packed"}, {"transport": "datadist"}],
    ids=["local", "tcp", "packed", "datadist"],
)
def test_nodes(start, one, other, settings):
    owner, reader = start(one, "Node", 100, **settings), start(other, "Node", 0, **settings)
    for blocks in ([0, 5], [9, 1]):  # on the host, the second takes one round trip
        ticket = owner.offer([7, 2])
        assert reader.pull(ticket, blocks) == [107, 102]
        assert owner.has_ended()
    with pytest.raises(RemoteError, match="LeaseError: the ticket is spent"):
        reader.pull(ticket, [0, 5])


def test_weights(start, one, other):
    values = {"none": [], "several buckets": list(range(2000)), "small": [1.5]}
    assert start(other, "Weights").pull(start(one, "Weights").publish(values)) == values


def test_pipes(start, one, other):
    port = free_port()
    ends = start(one, "Pipe", "kv_producer", port), start(other, "Pipe", "kv_consumer", port)
    for sender, receiver in (ends, ends[::-1]):
        for values in ([[1.5, 2.5]], None):
            sender.send(values)
            assert receiver.receive() == values


def _carrier(name):
    port = free_port()
    pool = {
        "prefill_device_ips": "198.51.100.1",
        "decode_device_ips": "198.51.100.2",
        "llmdatadist_comm_port": port,
    }
    return {"port": port} | (pool if name == "emulated pool" else {})


@pytest.mark.parametrize("carrier", ["mailbox", "emulated pool"])
def test_pipes_carry_tensors_and_entries(start, one, other, carrier):
    options = _carrier(carrier)
    producer = start(one, "Pipe", "kv_producer", **options)
    consumer = start(other, "Pipe", "kv_consumer", **options)
    producer.send([[1.5, 2.5]])
    producer.insert([1, 2], 10)
    assert consumer.receive() == [[1.5, 2.5]]
    assert consumer.select([1, 2]) == [10, 11, 12, None]


@pytest.mark.slow
@pytest.mark.parametrize("carrier", ["mailbox", "emulated pool"])
def test_pipes_report_expiry(start, one, other, carrier):
    options = _carrier(carrier)
    producer = start(one, "Pipe", "kv_producer", expiry_s=1.5, **options)
    consumer = start(other, "Pipe", "kv_consumer", **options)
    producer.send([1])
    producer.send([2])
    assert consumer.receive() == [1]
    time.sleep(2.5)
    producer.send([3])
    with pytest.raises(RemoteError, match="expired before"):
        consumer.receive()
    assert consumer.receive() == [3]


@pytest.mark.parametrize("carrier", ["mailbox", "emulated pool"])
def test_todays_consumer_reports_each_restart_across_an_upgrade(start, one, other, carrier):
    options = _carrier(carrier)
    consumer = start(TODAY, "Pipe", "kv_consumer", **options)
    for life, release in enumerate([one, one, other]):
        producer = start(release, "Pipe", "kv_producer", **options)
        for position in range(3):
            producer.send([life, position])
        if life:
            with pytest.raises(RemoteError, match="GapError: the sender has restarted"):
                consumer.receive()
        assert [consumer.receive(), consumer.receive()] == [[life, 0], [life, 1]]
        producer.kill()


def test_registration(start, closing, tmp_path, one, other):
    proxy = Proxy(tmp_path / "log", secret=SECRET, prefix=["env", "-C", folder_of(one)])
    http = Engine("D")
    for part in (proxy.kill, http.close):
        closing.callback(part)
    keys = {"proxy_ip": "127.0.0.1", "proxy_port": proxy.register_port, "http_port": http.port}
    pipe = start(other, "Pipe", "kv_producer", free_port(), secret=SECRET, **keys)
    assert eventually(lambda: proxy.states() == {http.address: "serving"})
    assert [book["error"] for book in proxy.instances()[http.address]["books"]] == [None]
    pipe.close()
    assert eventually(lambda: not proxy.states(), timeout_s=5)  # sooner than silence would tell


@pytest.mark.slow
def test_a_drain_outlasts_its_proxy(start, closing, tmp_path, one, other):
    proxy = Proxy(tmp_path / "log", prefix=["env", "-C", folder_of(one)])
    http = Engine("D")
    for part in (proxy.kill, http.close):
        closing.callback(part)
    keys = {"proxy_ip": "127.0.0.1", "proxy_port": proxy.register_port, "http_port": http.port}
    start(other, "Pipe", "kv_consumer", free_port(), **keys)
    assert eventually(lambda: proxy.states() == {http.address: "serving"})
    for method, state in [("POST", "drained"), ("DELETE", "serving")]:
        assert proxy.drain(http.address, method).getresponse().status == 200
        for _ in range(2):  # the reply to the first beat has then been heard
            assert eventually(lambda: proxy.instances()[http.address]["heartbeat_age_s"] > 0.5)
            assert eventually(lambda: proxy.instances()[http.address]["heartbeat_age_s"] < 0.5)
        proxy.kill()
        proxy.start()
        assert eventually(lambda state=state: proxy.states() == {http.address: state})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_vllm_engines(closing, tmp_path_factory, one, other, family):
    ours, theirs = (
        processes.Nursery(CURRENT, tmp_path_factory.mktemp(each), ["preload"], release=folder_of(each))
        for each in (one, other)
    )
    for nursery in (ours, theirs):
        closing.callback(nursery.close)
    common = {"served_model_name": "tiny", "enable_prefix_caching": False, "model": ours.model(family)}
    (p,) = ours.build("engine:Engine", ((), common | PRODUCER | {"tensor_parallel_size": 2}))
    d, single = theirs.build("engine:Engine", ((), common | CONSUMER), ((), common))
    trio, prompt = Trio(p, d, single), prompt_of(230)
    decoded = trio.hand_over(prompt)
    assert (decoded.tokens, decoded.counted[LOADED]) == (trio.alone(prompt), 229)
    assert trio.hand_over(prompt).counted[LOADED] == 229
    assert sum(nursery.log.read_text().count("has no fingerprint") for nursery in (ours, theirs)) == 1
