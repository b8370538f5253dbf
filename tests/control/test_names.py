"""Host names are resolved in the background, once for each connection."""

import socket
import threading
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
