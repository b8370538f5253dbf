"""vllm-omni 0.30's base class, factory and adapters around our connector, between processes."""

import json
from contextlib import ExitStack

import pytest
import torch

from ascend_kv.tools.child import Child
from tests.support import eventually, free_port

from .stages import Stage, described

pytestmark = pytest.mark.engine

_SETUPS = [("local", 1), ("tcp", 1), ("datadist", 1), ("tcp", 2), ("datadist", 2)]


@pytest.fixture(scope="module", params=_SETUPS, ids=lambda setup: "{}-{}-hosts".format(*setup))
def stages(request, tmp_path_factory):
    transport, hosts = request.param
    folders = [tmp_path_factory.mktemp("host") for _ in range(hosts)]
    extra = {
        "transport": transport,
        "buffer_bytes": 16 << 20,
        "staging_bytes": 4 << 20,
        "codec_chunk_frames": 25,
    }
    if hosts > 1:
        extra["addresses"] = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        sender, receiver = (stack.enter_context(Child(Stage, folders[-n], n, extra)) for n in range(2))
        yield sender, receiver
        assert eventually(lambda: sender.health()["waiting"] == 0)
        assert sender.health()["errors"] == receiver.health()["errors"] == 0


def _members(stage):
    connector = stage.connector
    return type(connector).__base__.__name__, connector.stage_id, connector.config["codec_chunk_frames"]


def test_it_has_what_omni_reads(stages):
    assert stages[1].run(_members) == ("OmniConnectorBase", 1, 25)


@pytest.mark.parametrize("by", ["key", "metadata"])
def test_a_payload_arrives_unchanged_and_once(stages, by):
    sender, receiver = stages
    ok, _, metadata = sender.put_everything(by)
    metadata = json.loads(json.dumps(metadata))
    assert ok
    assert receiver.gets_everything(by, metadata if by == "metadata" else None)
    assert receiver.get(by, metadata) is None
    assert receiver.wait(by, seconds=0.05) is None


def test_omnis_request_functions(stages):
    sender, receiver = stages
    inputs = {"prompt_token_ids": [1, 2, 3], "bytes": bytes(100_000)}
    notice, size = sender.send_request("request", inputs)
    received, metrics = receiver.receive_request(notice)
    assert (received, metrics["rx_transfer_bytes"]) == (inputs, size)
    assert 100_000 < size < 101_000
    assert receiver.receive_request(notice) == (None, None)


def test_each_streamed_chunk_arrives_once_as_plain_dicts(stages):
    sender, receiver = stages
    requests, count = ["a", "b", "c"], 8
    receiver.start_polling(requests)
    sender.stream(requests, count)

    def chunk(number, index):
        hidden = torch.full((3, 5000), float(100 * number + index))
        meta = {"finished": torch.tensor(index == count - 1), "chunk_seq": index}
        return {"hidden_states": {"layers": {24: hidden}}, "meta": meta}

    expected = {name: described([chunk(n, i) for i in range(count)]) for n, name in enumerate(requests)}
    assert eventually(lambda: receiver.streamed() == expected)
    assert receiver.wait("a_0_3", seconds=0.05) is None


def test_a_chunk_steers_omnis_prompt(stages):
    sender, receiver = stages
    sender.put("append", {"meta": {"next_stage_prompt_len": 2}})
    sender.put("replace", {"meta": {"next_stage_prompt_len": 2, "replace_streaming_prompt": True}})
    assert receiver.prompt_after("append") == (False, [5, 6, 7, 0, 0])
    assert receiver.prompt_after("replace") == (True, [0, 0])


def test_a_receiver_can_send_and_each_edge_is_counted(stages):
    sender, receiver = stages
    _, size, metadata = receiver.put("onward", [1], "12")
    assert sender.get("onward", metadata, "13") is None
    assert sender.get("onward", metadata, "12") == [1]
    sent, got = receiver.health()["edges"]["1->2"], sender.health()["edges"]["1->2"]
    assert (sent["puts"], sent["put_bytes"], got["gets"], got["get_bytes"]) == (1, size, 1, size)
    assert min(sent["put_seconds"], got["get_seconds"]) > 0


def test_cleanup_drops_exactly_its_key(stages):
    sender, receiver = stages
    sender.put("gone", 1)
    sender.put("gone_0_1", 2)
    sender.cleanup("gone")
    assert receiver.wait("gone", seconds=0.05) is None
    assert receiver.wait("gone_0_1", {"source_host": "127.0.0.1", "source_port": 1}) == 2
