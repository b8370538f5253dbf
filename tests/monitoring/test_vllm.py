"""Every expression, against a proxy and a live vLLM pair."""

import json
import re
from contextlib import ExitStack

import pytest

from tests.connector.servers import MODEL, Server
from tests.proxy.proxies import COMPLETE, Proxy
from tests.support import eventually

from .prometheus import ALERTS, QUERIES, ROOT, Prometheus, needs_prometheus

pytestmark = [pytest.mark.slow, pytest.mark.engine, pytest.mark.timeout(900), needs_prometheus]

BODY = {"prompt": "To bake bread you need flour, water, salt and yeast. " * 8, "max_tokens": 8}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with ExitStack() as stack:
        engines = []
        for role in ("kv_producer", "kv_consumer"):
            engines.append(Server({"kv_connector": "AscendKVConnector", "kv_role": role}, folder / role))
            stack.callback(engines[-1].process.kill)
        for each in engines:
            each.process.await_ready(each.is_up)
        p, d = engines
        proxy = Proxy(folder / "proxy", "--prefill", p.url, "--decode", d.url)
        stack.callback(proxy.kill)
        prometheus = Prometheus(folder, proxy=[proxy.url], prefill=[p.url], decode=[d.url])
        stack.callback(prometheus.kill)
        prometheus.await_start()
        prometheus.await_series("count(count_over_time(up[5m]) > 2 and up == 1) == 3")
        yield prometheus, proxy, d


def test_every_expression_has_series_before_the_first_request_and_a_request_shows(live):
    prometheus, proxy, d = live
    for query in QUERIES:
        prometheus.check(query, MODEL)

    assert proxy.fetch(COMPLETE, BODY | {"stream": True}, {"X-Request-Id": "traced"})[0] == 200
    for title in ("KV loaded", "KV load, p95", "Time between tokens, p95"):
        assert eventually(lambda title=title: prometheus.panel(title, MODEL), timeout_s=60), title
    assert eventually(lambda: prometheus.panel("Tokens per second")["prefill computed"], timeout_s=60)
    assert [name for name, rule in ALERTS.items() if prometheus.query(rule["expr"])] == []

    (line,) = eventually(lambda: re.findall(r'^\{.*"id":"traced".*\}$', proxy.log.read_text(), re.MULTILINE))
    load = rf"load request='\S*{json.loads(line)['engine_id']}\S*' outcome=done"
    assert eventually(lambda: re.search(load, d.process.log.read_text()))

    d.post(COMPLETE, BODY | {"prompt": "This has no ticket. " * 20})
    ((labels, _),) = prometheus.await_series(ALERTS["AscendKVMisses"]["expr"])
    assert labels["job"] == "decode"


def test_the_page_names_the_engines_metrics(live):
    prometheus, _, d = live
    page = (ROOT / "docs/monitoring.md").read_text()
    served = d.send("/metrics").getresponse().read().decode()
    for name in re.findall(r"^# TYPE vllm:ascend_kv_(\w+) ", served, re.MULTILINE):
        assert name.endswith("_created") or re.search(rf"^\| `{name}[`{{]", page, re.MULTILINE), name
    for selector in re.findall(r"`(vllm:(?!ascend_kv_`)[^`]+)`", page):
        prometheus.await_series(selector)
