"""Every engine and both proxies of the CPU fleet are restarted by SIGTERM, one by one, under load."""

import os
import random
import signal
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from itertools import product

import pytest

from tests.connector.servers import MODEL
from tests.proxy.proxies import COMPLETE, events_in, finish, text_in
from tests.support import eventually

from .fleets import PROMPTS, Fleet

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

SHORT, LONG = 6, 100  # tokens
PATIENCE_S = 300


def _body(prompt, tokens, stream):
    return {
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": stream,
        "cache_salt": str(random.random()),  # so that D never has the prompt already
    }


def _fetch(routers, body):
    """Acts as a load balancer, which tries the next router only if a connection is refused."""
    for router in routers:
        with suppress(ConnectionRefusedError):
            connection = router.send(COMPLETE, body, {"Content-Type": "application/json"})
            connection.sock.settimeout(PATIENCE_S)
            status, data = finish(connection)
            assert status == 200, data
            return data
    raise ConnectionRefusedError("by every router")


class Load:
    """Clients that ask for short and long answers, streamed and not, and count what they get."""

    def __init__(self, fleet):
        self.whole, self.failures = Counter(), []
        self._proxies, self._stop = list(fleet.proxies.values()), threading.Event()
        self._expected = {
            (prompt, tokens): text_in(_fetch([fleet.engines["prefill-0"]], _body(prompt, tokens, False)))
            for prompt, tokens in product(PROMPTS, (SHORT, LONG))
        }

    @contextmanager
    def running(self):
        kinds = [*product((SHORT, LONG), (False, True)), (LONG, True)]
        clients = [threading.Thread(target=self._work, args=kind) for kind in kinds]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            self._stop.set()
            for client in clients:
                client.join()

    def _work(self, tokens, stream):
        while not self._stop.is_set():
            try:
                self._ask(random.choice(PROMPTS), tokens, stream)
                self.whole[tokens, "streamed" if stream else "not streamed"] += 1
            except (AssertionError, OSError, HTTPException, ValueError) as error:
                self.failures.append(repr(error)[:500])

    def _ask(self, prompt, tokens, stream):
        data = _fetch(random.sample(self._proxies, 2), _body(prompt, tokens, stream))
        if stream:
            assert data.rstrip().endswith(b"[DONE]"), data[-300:]
            assert "error" not in events_in(data)[-1], data[-300:]
        assert text_in(data) == self._expected[prompt, tokens]


def _all_serve(fleet):
    wanted = dict.fromkeys(map(fleet.address, fleet.engines), "serving")
    return all(proxy.states() == wanted for proxy in fleet.proxies.values())


def _requests_at(fleet, name):
    """Counts the requests that are passing through a proxy or an engine."""
    if name in fleet.proxies:
        return sum(each["requests"] for each in fleet.proxies[name].instances().values())
    return sum(proxy.instances()[fleet.address(name)]["requests"] for proxy in fleet.proxies.values())


def _restart(fleet, name):
    # Only two clients ask for short answers, so one of three requests is a long one.
    busy = 1 if name.startswith("prefill") else 3
    assert eventually(lambda: _requests_at(fleet, name) >= busy, timeout_s=PATIENCE_S)
    program = fleet.programs[name]
    os.kill(program.pid, signal.SIGTERM)
    assert program.wait() == 0, program.log.read_text()[-4000:]
    fleet.start(name)
    assert eventually(lambda: _all_serve(fleet), timeout_s=60)


def test_a_rolling_restart_fails_no_request_and_cuts_no_stream(tmp_path):
    with ExitStack() as stack:
        proxy = {"replicas": 2, "shutdown_timeout_s": PATIENCE_S}
        fleet = Fleet(tmp_path, stack, proxy, drain_timeout_s=PATIENCE_S)
        fleet.start(*fleet.proxies, *fleet.engines)
        assert eventually(lambda: _all_serve(fleet), timeout_s=60)
        load = Load(fleet)
        with load.running():
            assert eventually(lambda: load.failures or len(load.whole) == 4, timeout_s=PATIENCE_S)
            assert load.failures == []
            for name in fleet.proxies | fleet.engines:
                _restart(fleet, name)
    print(f"whole: {dict(load.whole)}; failed: {len(load.failures)}")
    assert load.failures == []
