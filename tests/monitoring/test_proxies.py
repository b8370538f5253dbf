"""The dashboard, the rules and the page, against two live proxies that a real Prometheus scrapes."""

import json
import re

from tests.proxy.engines import Engine, replying
from tests.proxy.proxies import COMPLETE, Proxy
from tests.support import eventually

from .prometheus import ALERTS, DASHBOARD, PANELS, QUERIES, ROOT, Prometheus, needs_prometheus, promtool

PAGE = (ROOT / "docs/monitoring.md").read_text()
BODY = {"prompt": "hello", "max_tokens": 4}


@needs_prometheus
def test_a_fleet_shows_from_its_start(tmp_path, closing):
    """One test, because Prometheus waits 5 s before its first scrape, and each worker would start its own."""
    p, d, proxies = Engine("P"), Engine("D"), []
    closing.callback(p.close)
    closing.callback(d.close)
    for name in ("first", "second"):
        proxies.append(Proxy(tmp_path / name, "--prefill", p.address, "--decode", d.address))
        closing.callback(proxies[-1].kill)
    prometheus = Prometheus(tmp_path, proxy=[each.url for each in proxies])
    closing.callback(prometheus.kill)
    prometheus.await_start()

    _check_before_any_request(prometheus)
    d.script.append(replying(500, "{}"))
    for proxy in proxies:
        assert proxy.fetch(COMPLETE, BODY)[0] == 200
    _check_after_a_retry(prometheus, d)
    _check_what_a_proxy_serves(proxies[0])


def _await(look, expected):
    """A scrape that times out on a busy host hides its series until the next."""
    assert eventually(lambda: look() == expected, timeout_s=60), look()


def _check_before_any_request(prometheus):
    # Both have been scraped twice since they learnt the model, so a rate will see the first request.
    served = 'ascend_kv_proxy_model_requests_total{model="toy",status="200"}'
    prometheus.await_series(f"count(rate({served}[5m])) == 2")
    for query in QUERIES:
        if "vllm:" in query.expr:
            prometheus.query(query.expr)  # it parses; test_vllm.py has its series
        else:
            prometheus.check(query, "toy")
    _await(lambda: prometheus.panel("Engines by state"), {"P serving": 1, "D serving": 1})

    metric, label = re.findall(r"\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"])[0]
    _await(lambda: {labels[label] for labels, _ in prometheus.query(metric)}, {"toy", "unknown"})
    assert [title for title in PANELS if prometheus.panel(title, "another")] == ["Proxy CPU and stalls"]


def _check_after_a_retry(prometheus, d):
    prometheus.await_series('sum(ascend_kv_proxy_requests_total{status="200"}) == 2')
    assert [status for status, rate in prometheus.panel("Requests by status").items() if rate] == ["200"]
    assert [seconds > 0 for seconds in prometheus.panel("Mean request, by stage").values()] == [True] * 5
    _await(lambda: list(prometheus.panel("Failed attempts and rests", "toy")), [f"D {d.address} status"])


def _check_what_a_proxy_serves(proxy):
    served = proxy.fetch("/metrics")[1].decode()
    promtool("check", "metrics", stdin=served)
    names = re.findall(r"^# TYPE ascend_kv_proxy_(\w+) ", served, re.MULTILINE)
    (line,) = eventually(lambda: re.findall(r"^\{.*\}$", proxy.log.read_text(), re.MULTILINE))
    documented = set(re.findall(r"`(\w+)[`{]", PAGE))
    assert {name for name in [*names, *json.loads(line)] if not name.endswith("_created")} <= documented


def test_the_page_has_every_alert_and_panel():
    assert set(re.findall(r"`(AscendKV\w+)`", PAGE)) == set(ALERTS)
    assert set(re.findall(r"(?<!\*)\*([A-Z][^*]+)\*", " ".join(PAGE.split()))) == set(PANELS)


def test_panels_use_the_chosen_data_source_and_do_not_overlap():
    assert {panel["datasource"]["uid"] for panel in PANELS.values()} == {"${datasource}"}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(at["w"])
        for y in range(at["h"])
    ]
    assert len(cells) == len(set(cells))
