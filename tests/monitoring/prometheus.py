"""The files of deploy/monitoring, and a real Prometheus to try them on."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
import yaml

from tests.connector.processes import Program
from tests.proxy.proxies import RouterClient
from tests.support import eventually, free_port

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((SHIPPED / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
}

# .ci/run fails without them, so CI never skips.
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)


class Query(NamedTuple):
    """An expression, and the legend or summary that shows its labels."""

    name: str
    expr: str
    caption: str

    @property
    def measure(self):
        """The expression without its last condition, which hides the series of a healthy fleet."""
        return re.sub(r" (>|==) [\d.]+$|^absent", "", self.expr.strip())

    @property
    def selectors(self):
        return re.findall(r"(?:vllm:|ascend_kv_proxy_|process_)\w+(?:\{.*?\})?", self.expr)

    @property
    def labels(self):
        return set(re.findall(r"\{\{(?: \$labels\.)?(\w+) ?\}\}", self.caption))


QUERIES = [
    *(Query(name, rule["expr"], rule["annotations"]["summary"]) for name, rule in ALERTS.items()),
    *(
        Query(title, target["expr"], target["legendFormat"])
        for title, panel in PANELS.items()
        for target in panel["targets"]
    ),
]


def promtool(*arguments, stdin=None):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus(Program):
    """Runs the shipped config on loopback, with the given URLs as each job's targets."""

    def __init__(self, folder, **jobs):
        config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
        config["global"]["scrape_interval"] = "1s"
        for job in config["scrape_configs"]:
            targets = [url.removeprefix("http://") for url in jobs.get(job["job_name"], ())]
            job["static_configs"] = [{"targets": targets}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(SHIPPED / "alerts.yml", folder)
        self._client = RouterClient(free_port())
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        listen = f"--web.listen-address=127.0.0.1:{self._client.port}"
        super().__init__(["prometheus", *flags, listen], folder / "prometheus.log")

    def await_start(self):
        self.await_ready(lambda: self._client.answers("/-/ready"))

    def query(self, expr, model=".*"):
        """Fills in the variables as Grafana does. Returns each series' labels and value."""
        expr = expr.replace("$__rate_interval", "5m").replace("$model", model)
        status, body = self._client.fetch("/api/v1/query?" + urlencode({"query": expr}))
        assert status == 200, (expr, body)
        return [(each["metric"], float(each["value"][1])) for each in json.loads(body)["data"]["result"]]

    def await_series(self, expr, model=".*"):
        found = eventually(lambda: self.query(expr, model), timeout_s=60)
        assert found, f"{expr} returns nothing"
        return found

    def check(self, query, model):
        """Requires series from the whole and from each selector, with the labels that the caption shows."""
        assert query.selectors
        for selector in query.selectors:
            self.await_series(selector, model)
        for labels, _ in self.await_series(query.measure, model):
            assert query.labels <= labels.keys(), query
        self.query(query.expr, model)

    def panel(self, title, model=".*"):
        """Returns a panel's values by their legends."""
        return {
            target["legendFormat"].replace("{{", "{").replace("}}", "}").format_map(labels): value
            for target in PANELS[title]["targets"]
            for labels, value in self.query(target["expr"], model)
        }
