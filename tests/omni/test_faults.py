"""The stage connector when payloads are abandoned, stages stop or settings are wrong."""

import random
import subprocess
import sys

import pytest

from tests.support import eventually, free_port, frozen, resources

from .stages import Stage

pytestmark = pytest.mark.engine


@pytest.fixture
def start(spawn, tmp_path):
    def stage(host="a", **extra):
        (tmp_path / host).mkdir(exist_ok=True)
        return spawn(Stage, tmp_path / host, 0, extra)

    return stage


@pytest.fixture
def two_hosts():
    return {"transport": "tcp", "addresses": [f"127.0.0.1:{free_port()}"]}


def test_the_entry_point_needs_no_vllm_and_loads_no_torch():
    script = (
        "import sys, ascend_kv.omni.plugin as p; p.register(); p.register(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_abandoned_payloads_expire_and_make_room(start, tmp_path):
    sender, receiver = start(expiry_s=0.3, buffer_bytes=1 << 20), start()
    assert sender.put("first", bytes(900_000))[0]
    assert sender.put("second", bytes(900_000))[0]
    assert eventually(lambda: sender.health()["expired"] == 2)
    assert receiver.get("first") is receiver.get("second") is None
    assert not list(tmp_path.glob("a/*/*"))


def _poll_without_collecting(stage, keys):
    inbox = stage.connector._inbox
    inbox.arrivals.take = lambda _: None
    for key in keys:
        stage.get(key)
    del inbox.arrivals.take


def _abandon(sender, receiver, keys):
    for key in keys:
        assert sender.put(key, bytes(2000))[0]
    assert eventually(
        lambda: receiver.run(_poll_without_collecting, keys) or not sender.health()["waiting"], 60
    )


def test_payloads_that_are_never_collected_make_way_for_fresh_ones(start, two_hosts):
    sender, receiver = start("a", **two_hosts), start("b", **two_hosts, buffer_bytes=2 << 20)
    _abandon(sender, receiver, [str(number) for number in range(1030)])
    metadata = sender.put("by metadata", bytes(900_000))[2]
    sender.put("by key", bytes(900_000))
    assert receiver.get("by metadata", metadata) == receiver.wait("by key") == bytes(900_000)
    health = receiver.health()
    assert health["arrived"] + health["dropped"] == 1030
    assert 2000 * health["arrived"] < health["arrived_bytes"] < (2 << 20) - 900_000
    assert health["status"] == "degraded"
    assert "not collected" in health["problems"][0]


def test_arrivals_expire(start, two_hosts):
    sender, receiver = start("a", **two_hosts), start("b", **two_hosts, expiry_s=0.1)
    _abandon(sender, receiver, ["key"])
    assert eventually(lambda: receiver.health()["dropped"] == 1)
    assert (receiver.get("key"), receiver.health()["arrived_bytes"]) == (None, 0)


def test_a_payload_larger_than_the_receivers_buffer_arrives_alone(start, two_hosts):
    sender, receiver = start("a", **two_hosts), start("b", **two_hosts, buffer_bytes=1000)
    sender.put("key", bytes(100_000))
    assert receiver.wait("key") == bytes(100_000)


def test_health_names_a_host_for_as_long_as_it_cannot_be_reached(start, two_hosts):
    receiver = start("b", **two_hosts)
    assert receiver.health()["status"] == "healthy"
    (problem,) = eventually(lambda: receiver.get("key") or receiver.health()["problems"])
    assert two_hosts["addresses"][0] in problem
    start("a", **two_hosts).put("key", 1)
    assert (receiver.wait("key"), eventually(lambda: receiver.health()["status"] == "healthy")) == (1, True)


def test_what_cannot_be_sent_fails_alone(start):
    stage = start(buffer_bytes=1 << 20, timeout_s=0.1)
    assert stage.put("kept", bytes(900_000))[0]
    for payload in (bytes(2 << 20), bytes(900_000), {"a": Exception()}):
        assert stage.put("refused", payload) == (False, 0, None)
    assert (stage.get("kept"), stage.health()["errors"]) == (bytes(900_000), 3)
    assert stage.put("refused", bytes(900_000))[0]


def test_a_fragmented_buffer_keeps_every_byte(start):
    stage, choice, waiting = start(buffer_bytes=1 << 20), random.Random(0), {}
    for key in map(str, range(150)):
        waiting[key] = [choice.randbytes(choice.randrange(50_000)) for _ in range(2)]
        assert stage.put(key, waiting[key])[0]
        if len(waiting) > 8:
            taken = choice.choice(list(waiting))
            assert stage.get(taken) == waiting.pop(taken)


def test_a_second_put_replaces_the_first(start):
    one, other, receiver = start(), start(), start()
    one.put("key", 1)
    other.put("key", 2)
    assert eventually(lambda: one.health()["waiting"] == 0)
    assert [receiver.get("key"), receiver.get("key")] == [2, None]


def _replace_while_reading(stage):
    read = stage.connector._mailbox.read

    def overtaken(*arguments):
        del stage.connector._mailbox.read
        read(*arguments)
        stage.cleanup("key")
        stage.put("key", "new")

    stage.connector._mailbox.read = overtaken


def test_bytes_whose_entry_ended_during_the_read_are_not_returned(start):
    stage = start()
    stage.put("key", "old")
    stage.run(_replace_while_reading)
    assert [stage.get("key"), stage.get("key")] == [None, "new"]


def _take_all(stage, count):
    return [value for key in range(count) if (value := stage.get(str(key))) is not None]


def test_racing_readers_share_the_payloads(start):
    sender, *readers = (start() for _ in range(3))
    for key in range(300):
        sender.put(str(key), key)
    for reader in readers:
        reader.begin("run", _take_all, 300)
    assert sorted(value for reader in readers for value in reader.finish()) == list(range(300))


def test_a_frozen_sender_blocks_no_miss_or_deadline_and_loses_nothing(start, two_hosts):
    sender, receiver = start("a", **two_hosts), start("b", **two_hosts, timeout_s=1000)
    metadata = sender.put("key", 1)[2]
    with frozen(sender):
        assert receiver.get("key") is receiver.get("other") is None
        assert receiver.wait("key", metadata, seconds=0.1) is None
    assert receiver.wait("key") == 1


def test_one_address_serves_all_senders_of_a_host_and_outlives_the_first(start, two_hosts):
    receiver = start("b", **two_hosts)
    assert receiver.wait("early", seconds=0.05) is None
    first, second = start(**two_hosts), start(**two_hosts)
    first.put("early", 1)
    second.put("replica", 2)
    assert [receiver.wait("early"), receiver.wait("replica")] == [1, 2]
    first.kill()
    assert eventually(lambda: second.put("late", 3) and receiver.wait("late", seconds=0.3) == 3)


def test_a_killed_senders_directory_entries_give_a_miss_and_are_removed(start, tmp_path):
    receiver, sender = start(), start(expiry_s=2)
    sender.put("key", 1)
    sender.kill()
    assert receiver.get("key") is None
    assert eventually(lambda: start() and not [path for path in tmp_path.glob("a/*/*") if path.exists()])


@pytest.mark.parametrize("host", ["a", "b"])
def test_only_stages_with_the_secret_get_a_payload(start, two_hosts, host):
    metadata = (sender := start(**two_hosts, secret="right")).put("key", 1)[2]
    for stranger in (
        start(host, **two_hosts, timeout_s=1),
        start(host, **two_hosts, timeout_s=1, secret="wrong"),
    ):
        assert stranger.get("key", metadata) is stranger.wait("key", seconds=0.1) is None
    assert start(host, **two_hosts, secret="right").wait("key") == 1
    assert sender.health()["errors"] == 0


def test_close_leaves_nothing_and_can_be_repeated(start, two_hosts, tmp_path):
    stage = start(**two_hosts)
    stage.put("read", 1)
    assert stage.get("read") == 1
    stage.close()
    stage.close()
    assert (stage.put("late", 1), stage.get("late")) == ((False, 0, None), None)
    assert stage.health()["status"] == "closed"
    assert not list(tmp_path.glob("a/*/*"))
    assert resources(stage.pid)[2] == 0


@pytest.mark.parametrize("extra", [{"addresses": "no-port"}, {"transport": "rdma"}, {"expiry_s": -1}])
def test_a_bad_setting_is_named(start, extra):
    with pytest.raises(ValueError, match=f"bad value .* for {next(iter(extra))}"):
        start(**extra)
