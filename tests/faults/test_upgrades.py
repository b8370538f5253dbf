"""What earlier versions said must still be understood, and what later ones add must be ignored."""

from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import torch
import zmq

from ascend_kv import Node, release
from ascend_kv.control import wire
from ascend_kv.core import mailbox, messages, packed
from ascend_kv.core.ticket import Ticket, read_key
from ascend_kv.errors import LeaseError, ProtocolError, TicketError
from ascend_kv.pipe import by_mailbox, clusters
from ascend_kv.transports import host
from ascend_kv.transports.base import Card
from ascend_kv.transports.datadist import transport as datadist
from tests.faults import raw
from tests.fixtures.record import BLOCKS, SECRET

pytestmark = pytest.mark.parametrize("recording", raw.RECORDINGS.values(), ids=list(raw.RECORDINGS))

KINDS = {
    name: kind
    for module in (messages, packed, mailbox, by_mailbox, clusters, datadist)
    for name, kind in vars(module).items()
}
ANSWERS = {
    "Announce": int,
    "AwaitEnd": bool,
    "Claim": messages.Granted,
    "Hail": int,
    "Identify": int,
    "ListReaders": list[messages.Reader],
    "Pack": packed.Packed,
    "Peek": mailbox.Waiting,
    "Renew": list[str],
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
        later = wire.decode(_with_later_fields(bytes.fromhex(call["reply"])), wire.Reply)
        assert type(later.outcome(ANSWERS.get(request.kind))) is type(answer)
        for card in getattr(answer, "cards", ()):
            for transport, contact in _understood(card, Card).contacts.items():
                _understood(contact, datadist._Contact if transport == "datadist" else host._Contact)


def test_recorded_tickets_and_keys_are_still_good(recording):
    for ticket, secret in ((recording["ticket"], b""), (recording["signed ticket"], SECRET.encode())):
        assert Ticket.parse(ticket | {"a later field": 1}, secret).as_dict() == ticket
    assert read_key(recording["signed ticket"]["id"], SECRET.encode()).hex() == recording["read key"]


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
    with Node() as node, raw.connect(raw.contacts(node)["tcp"]) as data:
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
