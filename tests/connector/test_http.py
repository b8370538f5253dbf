"""A real model behind two real servers, driven as a router drives them. CI runs the `local` pair."""

import copy
import re
from collections import Counter
from typing import Any, NamedTuple

import pytest

from tests.support import eventually

from .servers import Server
from .trio import COMPUTED, LOADED, TO_PREFILL, new_salt

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
STORY = (
    "The lighthouse keeper, whose name was Orsolya, kept three things on her desk: a brass key, a green "
    "notebook and a jar of dried figs. Every evening she climbed the ninety steps, lit the lamp, and wrote "
    "down the ships that passed. One night a ship named the Petrel did not pass. The keeper's name was"
)
RECIPE = "To bake bread you need flour, water, salt and yeast. " * 4 + "The second ingredient is"


class Pair(NamedTuple):
    p: Server
    d: Server

    def prefill(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """The body to send to D."""
        body = body | {"cache_salt": new_salt()}
        answer = self.p.post(
            path, body | {"max_tokens": 1, "min_tokens": 1, "stream": False, "kv_transfer_params": TO_PREFILL}
        )
        return body | {"kv_transfer_params": answer["kv_transfer_params"]}

    def compare(self, path: str, body: dict[str, Any]) -> tuple[int, Counter[str]]:
        """Requires a single engine's tokens. Gives the prompts' length, and how D's metrics rose."""
        body = body | {"max_tokens": 12, "return_token_ids": True}
        alone, before = self.p.post(path, body | {"cache_salt": new_salt()}), self.d.metrics()
        answer = self.d.post(path, self.prefill(path, body))
        assert [c["token_ids"] for c in answer["choices"]] == [c["token_ids"] for c in alone["choices"]]
        self.await_empty()
        return answer["usage"]["prompt_tokens"], self.d.metrics() - before

    def await_empty(self) -> None:
        gauges = "kv_cache_usage_perc", "ascend_kv_leases", "num_requests_running", "num_requests_waiting"
        assert eventually(
            lambda: not any(found[name] for found in map(Server.metrics, self) for name in gauges)
        )
        assert not self.p.metrics()["ascend_kv_expired_leases"]


@pytest.fixture(
    scope="module",
    params=["local", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tcp", "datadist"))],
)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def pair(transport, tmp_path_factory):
    config: dict[str, Any] = {"kv_connector": "AscendKVConnector"}
    if transport != "local":  # which is what a whole config of name and role chooses
        config["kv_connector_extra_config"] = {"transport": transport}
    if transport == "datadist":
        config |= {"kv_connector": "Emulated", "kv_connector_module_path": f"{__package__}.inside.connectors"}
    logs = tmp_path_factory.mktemp(transport)
    pair = Pair(*(Server(config | {"kv_role": role}, logs / role) for role in ("kv_producer", "kv_consumer")))
    try:
        for server in pair:
            server.process.await_ready(server.is_up)
        yield pair
    finally:
        for server in pair:
            server.process.kill()


@pytest.mark.parametrize(
    ("path", "body"),
    [(COMPLETE, {"prompt": STORY}), (CHAT, {"messages": [{"role": "user", "content": STORY}]})],
    ids=["completion", "chat"],
)
def test_output_equals_one_engines_and_the_prefill_is_skipped(pair, transport, path, body):
    length, counted = pair.compare(path, body)
    assert (counted[LOADED], counted[COMPUTED]) == (length - 1, 1)
    assert counted["ascend_kv_loaded_bytes"] == -(-(length - 1) // 32) * 30 * 2 * 3 * 64 * 32 * 4
    assert f"over {transport}" in pair.d.process.log.read_text()


def test_loads_reach_vllms_log(pair):
    def is_logged() -> bool:
        pair.compare(COMPLETE, {"prompt": RECIPE})
        return "KV Transfer metrics: loads=" in pair.d.process.log.read_text()

    assert eventually(is_logged, timeout_s=60)  # vLLM logs nothing for an interval that had no tokens


def test_a_load_is_logged_under_the_requests_id(pair):
    pair.d.post(COMPLETE, pair.prefill(COMPLETE, {"prompt": STORY, "max_tokens": 1, "request_id": "traced"}))
    line = r"load request='\S*traced\S*' outcome=done bytes=[1-9]\d* queue_ms=\S+ link_ms=\S+ copy_ms=\S+"
    assert eventually(lambda: len(re.findall(line, pair.d.process.log.read_text())) == 1)


def test_metrics_are_present_before_their_first_event(pair):
    names = "misses:absent", "misses:ticket", "failures:peer", "load_seconds_count:copy", "loaded_bytes"
    assert {f"ascend_kv_{name}" for name in names} <= pair.p.metrics().keys()  # P loads nothing


def test_a_skipped_prefill_is_no_miss(pair):
    before = pair.d.metrics()
    for params in ({"skip_prefill": True}, None):
        pair.d.post(COMPLETE, {"prompt": RECIPE, "max_tokens": 1, "kv_transfer_params": params})
    assert eventually(lambda: (pair.d.metrics() - before)["request_success"] == 2)
    assert (pair.d.metrics() - before)["ascend_kv_misses:absent"] == 1


def test_three_samples(pair):
    # vLLM refuses several greedy samples, but a choice of one token is the same.
    _, counted = pair.compare(COMPLETE, {"prompt": STORY, "n": 3, "temperature": 1, "top_k": 1})
    assert counted[COMPUTED] == 3


def test_a_list_of_prompts(pair):
    length, counted = pair.compare(COMPLETE, {"prompt": [STORY, RECIPE, STORY[:40]]})
    assert (counted[LOADED], counted[COMPUTED]) == (length - 3, 3)


def test_a_rejected_request_releases(pair):
    body = pair.prefill(COMPLETE, {"prompt": STORY})
    assert pair.p.metrics()["ascend_kv_leases"] == 1
    pair.d.post(COMPLETE, body | {"max_tokens": 5000}, status=400)
    pair.await_empty()


def test_clients_that_leave_return_both_caches_to_zero(pair):
    """D has room for four, so the fifth leaves from the queue."""
    endless = {"prompt": STORY, "stream": True, "max_tokens": 1900, "ignore_eos": True}
    bodies = [pair.prefill(COMPLETE, endless) for _ in range(5)]
    clients = [pair.d.send(COMPLETE, body) for body in bodies[:4]]
    assert eventually(lambda: pair.d.metrics()["num_requests_running"] == 4)
    clients.append(pair.d.send(COMPLETE, bodies[4]))
    assert eventually(lambda: pair.d.metrics()["num_requests_waiting"] == 1)
    for client in reversed(clients):
        client.close()
    pair.await_empty()


@pytest.mark.slow
def test_between_data_parallel_ranks(tmp_path):
    config = {"kv_connector": "AscendKVConnector", "kv_role": "kv_both"}
    server = Server(config, tmp_path / "log", "--data-parallel-size", "2", "--api-server-count", "1")
    try:
        server.process.await_ready(server.is_up)
        ranks = [copy.copy(server) for _ in range(2)]
        for rank, view in enumerate(ranks):
            view.headers = server.headers | {"X-data-parallel-rank": str(rank)}
        for pair in (Pair(*ranks), Pair(*reversed(ranks))):
            length, counted = pair.compare(COMPLETE, {"prompt": STORY})
            assert counted[LOADED] == length - 1
    finally:
        server.process.kill()
