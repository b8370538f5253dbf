"""What earlier versions said must still be understood, and what later ones add must be ignored."""

import importlib
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import msgpack
import pytest
import torch
import zmq

import ascend_kv
from ascend_kv import Node, release
from ascend_kv.connector import loans, params
from ascend_kv.connector.provenance import Provenance
from ascend_kv.control import wire
from ascend_kv.core import mailbox, packed
from ascend_kv.discovery import registration
from ascend_kv.errors import LeaseError, ProtocolError, TicketError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket, read_key
from ascend_kv.omni.host_directory import DirectoryEntry
from ascend_kv.sharding.layout import WorkerLayout
from ascend_kv.transports.base import StoreMetadata
from ascend_kv.transports.datadist import peers
from ascend_kv.transports.datadist import transport as datadist
from ascend_kv.transports.host import transport as host
from ascend_kv.weights import buckets
from tests.faults import raw
from tests.fixtures.layouts import worker_layouts
from tests.fixtures.record import BLOCKS, SECRET

pytestmark = pytest.mark.parametrize("recording", raw.RECORDINGS.values(), ids=list(raw.RECORDINGS))

for _module in pkgutil.walk_packages(ascend_kv.__path__, "ascend_kv."):
    with suppress(ImportError):  # those that need vLLM define no message
        importlib.import_module(_module.name)


def _kinds(base):
    for message in base.__subclasses__():
        if not message.__module__.startswith("ascend_kv."):
            continue
        if "kind" in vars(message):
            yield message.kind, message
        else:
            assert message.__subclasses__(), f"{message} has no kind of its own"
        yield from _kinds(message)


KINDS = dict(_kinds(wire.Message))
ANSWERS = {
    "Announce": int,
    "AwaitEnd": bool,
    "Borrow": loans.Loan | None,
    "Claim": messages.Granted,
    "DescribeStore": bytes,
    "DescribeWeights": buckets.Manifest,
    "FillBucket": buckets.FillReply,
    "FindNotes": dict[str, DirectoryEntry],
    "FindPrompt": params.TransferParams,
    "Hail": int,
    "HashMedia": bytes,
    "Identify": int,
    "ListReaders": list[messages.Reader],
    "ListStores": list[bytes],
    "Pack": packed.Packed,
    "Peek": mailbox.Waiting | mailbox.Gap,
    "Renew": list[str],
    "RequestLink": peers.Linked,
    "Survey": list[messages.LeaseState],
    "Take": bytes,
}


def _from_a_later_version(value):
    if isinstance(value, dict):
        return {"a later field": [1]} | {key: _from_a_later_version(item) for key, item in value.items()}
    return [_from_a_later_version(item) for item in value] if isinstance(value, list) else value


def _includes(ours, theirs):
    if isinstance(theirs, dict):
        return all(_includes(ours[key], item) for key, item in theirs.items())
    if isinstance(theirs, list):
        return len(ours) >= len(theirs) and all(map(_includes, ours, theirs))
    return ours == theirs


def _understood(data, kind):
    """Nothing that was said is lost, also among fields that we do not know."""
    decoded = wire.decode(data, kind)
    assert _includes(msgpack.unpackb(wire.encode(decoded)), msgpack.unpackb(bytes(data)))
    return decoded


def _with_later_fields(frame):
    return msgpack.packb(_from_a_later_version(msgpack.unpackb(frame)))


def test_every_kind_of_request_has_been_recorded(recording):
    assert len(KINDS) == len(list(_kinds(wire.Message)))
    recorded = {kind for each in raw.RECORDINGS.values() for kind in each["calls"]}
    assert KINDS.keys() == recorded - {"a gap", "an error", "Claim on datadist"}


def test_recorded_messages_mean_the_same(recording):
    for name, call in recording["calls"].items():
        request = _understood(bytes.fromhex(call["request"]), wire.Request)
        reply = _understood(bytes.fromhex(call["reply"]), wire.Reply)
        body = _understood(request.body, KINDS[request.kind])
        assert wire.decode(_with_later_fields(bytes(request.body)), type(body)) == body
        if name == "an error":
            with pytest.raises(LeaseError, match="unknown lease"):
                reply.outcome(None)
            continue
        answer = _understood(reply.body, ANSWERS.get(request.kind))
        if name == "FindNotes":  # its keys are data, not fields
            continue
        later = wire.decode(_with_later_fields(bytes.fromhex(call["reply"])), wire.Reply)
        assert type(later.outcome(ANSWERS.get(request.kind))) is type(answer)
        for store in answer.stores if request.kind == "Claim" else ():
            for transport, contact in _understood(store, StoreMetadata).connection_info.items():
                _understood(
                    contact,
                    datadist._ConnectionInfo if transport == "datadist" else host._ConnectionInfo,
                )


def test_recorded_tickets_and_keys_are_still_good(recording):
    for ticket, secret in ((recording["ticket"], b""), (recording["signed ticket"], SECRET.encode())):
        assert Ticket.parse(ticket | {"a later field": 1}, secret).as_dict() == ticket
    assert read_key(recording["signed ticket"]["id"], SECRET.encode()).hex() == recording["read key"]


def test_the_connectors_handshake_says_all_that_it_did(recording):
    for name, ours in worker_layouts().items():
        theirs = bytes.fromhex(recording["handshakes"][name])
        assert _includes(msgpack.unpackb(wire.encode(ours)), msgpack.unpackb(theirs)), name
        assert wire.decode(_with_later_fields(theirs), WorkerLayout) == _understood(theirs, WorkerLayout)


def test_a_recorded_provenance_is_read_whole(recording):
    if "provenance" not in recording:
        pytest.skip("this release sent none")
    assert _understood(bytes.fromhex(recording["provenance"]), Provenance).lora


def test_recorded_kv_transfer_params_are_read_whole(recording):
    given = recording["kv_transfer_params"]
    request = SimpleNamespace(kv_transfer_params=None, request_id=given["remote_request_id"])
    assert params.TransferParams.parse(given, b"").as_params(request, given["remote_engine_id"]) == given


@pytest.mark.parametrize(
    ("name", "message"), [("beat", registration.Beat), ("answer", registration.BeatReply)]
)
def test_heartbeats_are_signed_as_they_were(recording, name, message):
    frame = bytes.fromhex(recording["heartbeats"][name])
    assert registration.is_authentic(frame, message, SECRET.encode())
    ours = registration.seal(_understood(frame, message), SECRET.encode())
    assert registration.is_authentic(ours, message, SECRET.encode())
    # Not byte for byte: the header of a struct's map grows with the number of its fields.
    assert msgpack.unpackb(ours) | {"signature": ""} == msgpack.unpackb(frame) | {"signature": ""}


def test_a_node_serves_a_recorded_reader(recording):
    caches = list(torch.randint(100, (2, 32, 256), dtype=torch.int8))
    with Node(caches, secret=SECRET) as node:
        lease = node.offer(BLOCKS)
        public, private = zmq.curve_keypair()
        keys = {
            "curve_serverkey": bytes.fromhex(recording["server key"]),
            "curve_publickey": public,
            "curve_secretkey": private,
        }
        with raw.dealer(lease.ticket["port"], **keys) as reader:

            def replay(kind, **fields):
                request = _from_a_later_version(
                    msgpack.unpackb(bytes.fromhex(recording["calls"][kind]["request"]))
                )
                ours = {"boot": lease.ticket["boot"], "id": lease.ticket["id"], **fields}
                request["body"] |= {key: value for key, value in ours.items() if key in request["body"]}
                reply = raw.ask(reader, msgpack.packb(request))
                assert reply["error"] is None
                return reply["body"]

            (card,) = replay("Claim")["cards"]
            replay("FreeSlot", slot=replay("Pack")["slot"])
            for contact in msgpack.unpackb(card)["contacts"].values():
                with raw.connect(msgpack.unpackb(contact)) as data:
                    data.sendall(raw.data_request(read_key(lease.ticket["id"], SECRET.encode()), 7, 256))
                    assert raw.data_reply(data, 256) == caches[0][7].numpy().tobytes()
            replay("Release")
        assert lease.wait(0)


def test_another_version_is_refused_with_both_numbers(recording):
    with pytest.raises(TicketError, match="has version 7; this side reads version 1"):
        release(recording["ticket"] | {"version": 7})
    with Node() as node, raw.connect(raw.connection_info(node)["tcp"]) as data:
        data.sendall(raw.data_request(bytes(16), 0, 1, magic=b"AKV7"))
        assert "data protocol version 7, the other 1" in raw.data_reply(data)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as later, ThreadPoolExecutor() as pool:
        port = later.bind_to_random_port("tcp://127.0.0.1")
        released = pool.submit(release, recording["ticket"] | {"port": port})
        identity, request = later.recv_multipart()
        later.send_multipart(
            [identity, msgpack.packb({"version": 7, "call": msgpack.unpackb(request)["call"]})]
        )
        with pytest.raises(ProtocolError, match="control protocol version 7, the other 1"):
            released.result()
