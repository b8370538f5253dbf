"""Each alert fires and stays quiet, by `promtool test rules`. Series have a sample a minute, up to 20."""

import re
from typing import NamedTuple

import yaml

from .prometheus import ALERTS, SHIPPED, needs_prometheus, promtool

ZERO, ONE, TWO = "0x20", "1x20", "2x20"
RISING, BUSY = "0+1x20", "0+1000x20"
ONCE = "0x15 1x4"  # a counter's one event, or a state that has not yet lasted for 5 minutes
JUST_FELL = "1x18 0 0"
ENGINE = {"role": "D", "address": "d:8200"}


class Case(NamedTuple):
    alert: str
    series: dict[str, str]
    fires: dict[str, str] | None = None  # with these labels
    value: str = ""  # as the summary shows it


def _series(name, **labels):
    return name + "{" + ",".join(f'{label}="{value}"' for label, value in labels.items()) + "}"


def proxies(name, *values, job="proxy", **labels):
    """One metric of the proxies a, b and so on."""
    name = name if name == "up" else f"ascend_kv_proxy_{name}"
    return {
        _series(name, job=job, instance=at, **labels): each for at, each in zip("ab", values, strict=False)
    }


def engine(name, values, instance="d:8200", **labels):
    return {_series(f"vllm:ascend_kv_{name}", job="decode", instance=instance, **labels): values}


def decoders(*values, state="serving", **labels):
    return proxies("instances", *values, role="D", state=state, **labels)


def requests(status, *values, model="m"):
    return proxies("model_requests_total", *values, model=model, status=status)


def loads(values, **labels):
    return engine("load_seconds_count", values, stage="copy", **labels) | engine(
        "load_seconds_count", values, stage="link", **labels
    )


def unreachable(*values):
    return proxies("instance_state", *values, **ENGINE, model="m", state="unreachable")


FLEET, D = {"job": "proxy"}, {"job": "decode", "instance": "d:8200"}
CASES = {
    "every proxy has gone": Case("NoProxy", proxies("active_requests", "0x5 stale", "0x9 stale"), {}),
    "one proxy is left": Case("NoProxy", proxies("active_requests", "0x5 stale", ZERO)),
    "the only proxy is down": Case(
        "ProxyDown",
        proxies("up", "1x5 0x14") | proxies("active_requests", "0x5 stale"),
        FLEET | {"instance": "a"},
    ),
    "one proxy of two never started": Case(
        "ProxyDown", proxies("up", ONE, ZERO) | proxies("active_requests", ZERO), FLEET | {"instance": "b"}
    ),
    "a proxy restarts, and another program is down": Case(
        "ProxyDown",
        proxies("up", JUST_FELL)
        | proxies("active_requests", "0x18 stale")
        | proxies("up", ZERO, job="other"),
    ),
    "no proxy has a D, though another fleet has": Case(
        "RoleNotServing", decoders(ZERO, ZERO) | decoders(ONE, job="other"), FLEET | {"role": "D"}
    ),
    "one proxy has a D": Case("RoleNotServing", decoders(ZERO, ONE)),
    "the last D has only just left": Case("RoleNotServing", decoders(JUST_FELL, JUST_FELL)),
    "one model fails beside a busy one": Case(
        "RequestsFail",
        requests(502, RISING, RISING) | requests(200, "0+3x20", "0+3x20") | requests(200, BUSY, model="n"),
        FLEET | {"model": "m"},
        "25%",
    ),
    "an idle proxy fails a few of the fleet's requests": Case(
        "RequestsFail", requests(502, RISING, ZERO) | requests(200, ZERO, BUSY)
    ),
    "clients err or leave": Case(
        "RequestsFail", requests(400, BUSY) | requests(499, BUSY) | requests(502, ZERO)
    ),
    "an idle fleet fails one request": Case("RequestsFail", requests(502, ONCE) | requests(200, ZERO)),
    "a proxy lacks a D": Case(
        "ProxyLacksEngines", decoders(TWO, ONE), FLEET | {"instance": "b", "role": "D"}, "1"
    ),
    "one proxy rests a D, and another fleet is larger": Case(
        "ProxyLacksEngines",
        decoders(TWO, ONE) | decoders(ZERO, ONE, state="resting") | decoders("9x20", job="other"),
    ),
    "a proxy keeps stalling": Case(
        "ProxyStalls", proxies("stalled_seconds_total", RISING, ZERO), FLEET | {"instance": "a"}
    ),
    "a proxy stalled once": Case("ProxyStalls", proxies("stalled_seconds_total", ONCE)),
    "two proxies cannot reach a D": Case("EngineUnreachable", unreachable(ONE, ONE), FLEET | ENGINE),
    "one proxy cannot reach a D": Case("EngineUnreachable", unreachable(ZERO, ONE), FLEET | ENGINE),
    "a D restarts": Case("EngineUnreachable", unreachable(ONCE, ONCE)),
    "two proxies keep resting a D": Case(
        "EngineKeepsFailing", proxies("instance_rests_total", RISING, RISING, **ENGINE), FLEET | ENGINE
    ),
    "a D rested once, and a proxy restarted": Case(
        "EngineKeepsFailing", proxies("instance_rests_total", ONCE, "7x9 0x10", **ENGINE)
    ),
    "a D only misses, beside a good one": Case(
        "Misses",
        engine("misses_total", RISING, cause="peer") | loads(ZERO) | loads(BUSY, instance="e:8200"),
        D,
        "100%",
    ),
    "misses are rare": Case("Misses", engine("misses_total", RISING, cause="lease") | loads(BUSY)),
    "half of a D's loads fail": Case(
        "LoadsFail", engine("failures_total", RISING, cause="peer") | loads(RISING), D, "50%"
    ),
    "failed loads are rare": Case("LoadsFail", engine("failures_total", RISING, cause="peer") | loads(BUSY)),
    "leases keep expiring": Case("LeasesExpire", engine("expired_leases_total", RISING), D),
    "a D died with some leases": Case("LeasesExpire", engine("expired_leases_total", ONCE)),
}


def _as_test(name, case):
    rule, expected = ALERTS[f"AscendKV{case.alert}"], []
    if case.fires is not None:
        summary = re.sub(r"\{\{ \$value.*?\}\}", case.value, rule["annotations"]["summary"])
        summary = re.sub(r"\{\{ \$labels\.(\w+) \}\}", lambda found: case.fires[found[1]], summary)
        expected = [{"exp_labels": case.fires | rule["labels"], "exp_annotations": {"summary": summary}}]
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in case.series.items()],
        "alert_rule_test": [{"eval_time": "20m", "alertname": rule["alert"], "exp_alerts": expected}],
    }


@needs_prometheus
def test_the_shipped_files_are_valid():
    promtool("check", "rules", SHIPPED / "alerts.yml")
    promtool("check", "config", SHIPPED / "prometheus.yml")


@needs_prometheus
def test_alerts_fire_and_stay_quiet(tmp_path):
    tests = [_as_test(name, case) for name, case in CASES.items()]
    (tmp_path / "cases.yml").write_text(
        yaml.safe_dump({"rule_files": [str(SHIPPED / "alerts.yml")], "tests": tests})
    )
    promtool("test", "rules", tmp_path / "cases.yml")


def test_every_alert_has_a_case_of_each_kind():
    found = {(f"AscendKV{case.alert}", case.fires is None) for case in CASES.values()}
    assert found == {(alert, is_quiet) for alert in ALERTS for is_quiet in (True, False)}
