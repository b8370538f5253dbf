"""Host names are resolved in the background, once for each connection."""

import socket
import threading
import time
from contextlib import closing

import pytest

from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller, Endpoint
from ascend_kv.errors import DeadlineError, PeerError
from ascend_kv.leases.messages import ListReaders


@pytest.fixture
def name_server(monkeypatch):
    """It knows the name "peer", and answers once its event is set."""
    may_answer, asked, lookup = threading.Event(), [], socket.getaddrinfo

    def answer(host, *args, **kwargs):
        asked.append(host)
        may_answer.wait(30)
        if host != "peer":
            raise socket.gaierror("no such name")
        return lookup("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    yield may_answer, asked
    may_answer.set()


@pytest.fixture
def peer():
    with closing(Endpoint(Settings())) as endpoint:
        endpoint.server.handle(ListReaders, lambda _: 7)
        yield endpoint.address


def test_a_slow_name_server_delays_only_the_calls_that_need_it(peer, name_server):
    may_answer, asked = name_server
    with closing(Caller(Settings())) as caller:
        named = [caller.call(peer._replace(host="peer"), ListReaders(), int) for _ in range(3)]
        assert caller.call(peer, ListReaders(), int).result() == 7
        assert not any(call.done() for call in named)
        may_answer.set()
        assert [call.result() for call in named] == [7] * 3
        assert caller.call(peer._replace(host="peer"), ListReaders(), int).result() == 7
    assert asked == ["peer"]


def test_a_silent_name_server_meets_the_deadline_and_an_unknown_name_is_named(peer, name_server):
    with closing(Caller(Settings(timeout_s=1))) as caller:
        assert isinstance(caller.call(peer._replace(host="peer"), ListReaders()).exception(), DeadlineError)
        name_server[0].set()
        with pytest.raises(PeerError, match="cannot resolve the host name 'other'"):
            caller.call(peer._replace(host="other"), ListReaders()).result()


def test_calls_that_time_out_one_by_one_do_not_keep_ending_the_next_connection(peer, name_server):
    may_answer, asked = name_server
    named = peer._replace(host="peer")
    with closing(Caller(Settings(timeout_s=1))) as caller:
        connect, connections = caller._client._connect, []
        caller._client._connect = lambda address: connections.append(address) or connect(address)
        calls, began_at = [], time.monotonic()
        while len(calls) < 20 or not calls[19].done():
            calls.append(caller.call(named, ListReaders(), int))
            time.sleep(0.05)
        seconds = time.monotonic() - began_at
        assert len(connections) <= 1 + 2 * seconds
        may_answer.set()
        assert caller.call(named, ListReaders(), int).result() == 7
    assert len(asked) <= 3  # the lookups of ended connections were dropped
