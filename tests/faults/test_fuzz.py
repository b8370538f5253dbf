"""Damaged control messages and tickets give our own errors. tests/native fuzzes the data frames."""

import logging
import random
from contextlib import suppress

import msgpack
import pytest
import torch

from ascend_kv import KVError, Node
from ascend_kv.leases.ticket import Ticket
from tests.faults import raw
from tests.fixtures.record import BLOCKS

CALLS = raw.RECORDINGS["0.1.0"]["calls"]
ROUNDS = [1, pytest.param(15, marks=pytest.mark.slow)]
_ADDRESSES = "address", "contacts"  # left alone, so that a reader connects only to our own sockets
_ODD_VALUES = [
    *(None, True, "", "x" * 400, "0" * 32, b"", b"\xff" * 8, b"\x00" * 7, [], [[]], {}, {"": 0}),
    *(
        -1,
        0,
        1,
        2,
        3,
        255,
        257,
        2**31,
        2**62 - 1,
        2**63,
        2**64 - 1,
        -(2**63),
        0.5,
        float("nan"),
        float("inf"),
    ),
]


def mutated(value, chance):
    """One part of it is replaced, dropped or repeated. That reaches into encoded parts too."""
    if isinstance(value, bytes):
        with suppress(ValueError, TypeError):
            if isinstance(inner := msgpack.unpackb(value), dict):
                return msgpack.packb(mutated(inner, chance))
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.05:
        return chance.choice(_ODD_VALUES)
    copy = value.copy()
    at = chance.choice(
        [k for k in value if k not in _ADDRESSES] if isinstance(value, dict) else range(len(value))
    )
    if (kind := chance.random()) < 0.05:
        del copy[at]
    elif kind < 0.1 and isinstance(copy, list):
        copy.append(copy[at])
    else:
        copy[at] = mutated(copy[at], chance)
    return copy


def damaged(frame, chance):
    at = chance.randrange(len(frame))
    return (
        frame[:at] + chance.randbytes(chance.randrange(3)) + frame[at + chance.choice([0, 1, len(frame)]) :]
    )


def recorded(name, side):
    return msgpack.unpackb(bytes.fromhex(CALLS[name][side]))


@pytest.fixture
def caches():
    return list(torch.randint(100, (2, 32, 256), dtype=torch.int8))


@pytest.mark.parametrize("thousands", ROUNDS)
def test_no_request_upsets_a_node(caches, caplog, thousands):
    chance, names, before = random.Random(0), [*CALLS, *["Pack"] * 10], [cache.clone() for cache in caches]
    with Node(caches) as node, Node(caches) as reader, raw.dealer(node.offer([]).ticket["port"]) as fuzzer:
        for _ in range(1000 * thousands):
            lease, request = node.offer(BLOCKS), recorded(chance.choice(names), "request")
            request["body"] |= {key: lease.ticket[key] for key in ("boot", "id")}
            request["body"] = mutated(request["body"], chance)
            frame = msgpack.packb(request | {"wait_s": 0})
            fuzzer.send_multipart([b"", damaged(frame, chance)] if chance.random() < 0.2 else [frame])
            # Requests are taken in order, so once this one is answered, that one has been taken.
            fuzzer.send(msgpack.packb({"version": 0, "call": -1}))
            while (reply := msgpack.unpackb(fuzzer.recv()))["call"] != -1:
                assert "unexpectedly" not in str(reply["error"]), request
            lease.revoke()
        reader.pull(node.offer([3]).ticket, [3]).result()
    assert all(map(torch.equal, caches, before))
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("thousands", ROUNDS)
@pytest.mark.parametrize("route", ["direct", "packed"])
def test_no_grant_upsets_a_reader(caches, caplog, route, thousands):
    chance, into = random.Random(0), torch.zeros(2, 32, 256, dtype=torch.int8)
    with Node(caches) as owner, Node(list(into), route=route, timeout_s=0.5) as reader:
        ticket = owner.offer([]).ticket
        with raw.relay(ticket["port"]) as (port, relay_one):

            def damage_the_grant(reply):
                return reply | {"body": mutated(reply["body"], chance)}

            for _ in range(300 * thousands):
                reader._agent._peers.clear()  # or it would claim at the store
                lease = owner.offer(BLOCKS)
                pull = reader.pull(lease.ticket | {"port": port}, [4, 5])
                relay_one(damage_the_grant)
                while not pull.done():
                    relay_one()
                assert isinstance(pull.exception(), KVError | None), repr(pull.exception())
                lease.revoke()
    assert not into[:, :4].any()
    assert not into[:, 6:].any()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_no_ticket_gives_another_kind_of_error():
    chance, outcomes = random.Random(0), set()
    for _ in range(5000):
        name, secret = chance.choice([("ticket", b""), ("signed ticket", b"x")])
        try:
            outcomes.add(type(Ticket.parse(mutated(raw.RECORDINGS["0.1.0"][name], chance), secret)))
        except KVError as error:
            outcomes.add(type(error))
    assert {outcome.__name__ for outcome in outcomes} == {"Ticket", "TicketError"}
