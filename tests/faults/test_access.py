"""With a secret, even a stranger who holds a good ticket can do nothing with it."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_kv import KVError, Node, release
from ascend_kv.errors import PeerError, TicketError
from ascend_kv.leases.ticket import read_key, receipt
from tests.faults import raw

SECRET = "correct horse battery staple"


@pytest.fixture
def cache():
    return torch.randint(100, (8, 256), dtype=torch.int8)


@pytest.fixture
def owner(cache):
    with Node([cache], secret=SECRET) as node:
        yield node


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_ticket_is_no_key_to_a_data_connection(owner, cache, transport):
    transfer_id = owner.offer([3]).ticket["id"]

    def read(secret):
        with raw.connect(raw.connection_info(owner)[transport]) as data:
            data.sendall(raw.data_request(read_key(transfer_id, secret), 3, 256))
            return raw.data_reply(data, 256)

    assert "lease" in read(b"")
    assert "lease" in read(b"another secret")
    assert read(SECRET.encode()) == cache[3].numpy().tobytes()


def test_an_overheard_key_neither_claims_again_nor_releases(owner):
    lease, contact = owner.offer([3]), raw.connection_info(owner)["tcp"]
    key, holder = read_key(lease.ticket["id"], SECRET.encode()), b"1" * 32

    def ask(connection, request, size=0):
        connection.sendall(request)
        return raw.data_reply(connection, size)

    with raw.connect(contact) as reader:
        assert ask(reader, raw.claim_request(key, holder), 8) == (3).to_bytes(8, "little")
        for request, refusal in [
            (raw.claim_request(key, holder), "already"),
            (raw.claim_request(key, b"2" * 32), "already"),
            (raw.release_request(key), "no claim"),
        ]:
            with raw.connect(contact) as stranger:
                assert refusal in ask(stranger, request)
        assert not lease.wait(0)
        assert ask(reader, raw.release_request(key), 16) == receipt(lease.ticket["id"], SECRET.encode())
    assert lease.wait(0)


def test_an_order_gets_only_leased_blocks(owner, cache):
    key = read_key(owner.offer([3]).ticket["id"], SECRET.encode())

    def order(block, size=256):
        with raw.connect(raw.connection_info(owner)["tcp"]) as data:
            data.sendall(raw.order_request(key, block, size))
            assert raw.data_reply(data) == b""
            return raw.data_reply(data, size)

    assert order(3) == cache[3].numpy().tobytes()
    assert "not in the lease" in order(4)
    assert "reaches byte 257" in order(3, 257)


def test_a_stranger_at_a_dead_owners_port_cannot_confirm_its_bytes(owner, cache):
    with Node([cache.clone()], secret=SECRET, transport="tcp") as reader, ThreadPoolExecutor() as pool:
        reader.pull(owner.offer([3]).ticket, [0]).result()
        ticket, port = owner.offer([3]).ticket, raw.connection_info(owner)["tcp"]["port"]
        links = dict(reader._agent.store._transport._links)
        owner.close()

        def impersonate(listener):
            with listener.accept()[0] as connection:
                for answer in (bytes(8 + 256), bytes(8 + 16)):  # the block, and a receipt
                    connection.recv(4096)
                    connection.sendall(answer)

        with socket.create_server((ticket["host"], port)) as listener:
            listener.settimeout(30)
            served = pool.submit(impersonate, listener)
            reader._agent.store._transport.find_link = links.get  # as until the dead link is noticed
            assert isinstance(reader.pull(ticket, [0]).exception(), PeerError)
            served.result()


def test_a_stranger_cannot_free_a_lease(owner):
    lease = owner.offer([3])
    with raw.dealer(lease.ticket["port"]) as stranger:
        stranger.send(raw.request("Discard", boot=lease.ticket["boot"], id=lease.ticket["id"]))
        assert not stranger.poll(300)
    with pytest.raises(KVError, match="secret differs"):
        release({key: value for key, value in lease.ticket.items() if key != "signature"})
    assert not lease.wait(0)
    release(lease.ticket, secret=SECRET)
    assert lease.wait(5)


@pytest.mark.parametrize("signature", ["kept", "dropped"])
def test_a_stranger_cannot_send_a_reader_elsewhere(owner, signature):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        ticket = owner.offer([3]).ticket | {"port": elsewhere.getsockname()[1]}
        if signature == "dropped":
            del ticket["signature"]
        with pytest.raises(TicketError, match="forged"):
            owner.pull(ticket, [4])
        elsewhere.settimeout(0.2)
        with pytest.raises(TimeoutError):
            elsewhere.accept()


def test_no_log_or_error_gives_a_secret_or_a_token_away(owner, cache, caplog):
    caplog.set_level(logging.DEBUG, "ascend_kv")
    tickets, errors = [owner.offer([3]).ticket for _ in range(2)], []
    with Node([cache.clone()], secret=SECRET) as reader, Node([cache.short()], secret=SECRET) as other:
        spent, live = tickets
        attempts = [
            lambda: reader.pull(spent, [0]).result(),
            lambda: reader.pull(spent, [0]).result(),
            lambda: reader.pull(live | {"port": live["id"]}, [0]),
            lambda: reader.pull(live, [0, 1]).result(),
            lambda: other.pull(live, [0]).result(),
            lambda: release(live, secret=SECRET + "?"),
            lambda: Node(secret=[SECRET]),
            lambda: (owner.close(), reader.pull(live, [0]).result()),
        ]
        for attempt in attempts:
            try:
                attempt()
            except KVError as error:
                errors.append(f"{error!r} {error.__cause__!r}")
        said = " ".join([caplog.text, *errors, repr(reader._settings)])
    assert len(errors) == len(attempts) - 1
    assert "reading from" in said
    assert not [word for t in tickets for word in (SECRET, t["id"], t["signature"]) if word in said]
