"""Manifests against Kubernetes' schemas. No package carries LeaderWorkerSet's, so its pods stand for it."""

import argparse
import json
import re

import kubernetes_validate
import pytest
import yaml

from ascend_kv.cli import proxy as proxy_command
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import manifests
from ascend_kv.tools.deploy.placement import load

from .fleets import TOPOLOGIES, calls_of, edited, flag
from .test_scripts import AWKWARD

KUBERNETES = "1.34"


def _objects(path):
    text = manifests.files(load(path))["kubernetes.yaml"]
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


def _group(objects, name):
    return objects["LeaderWorkerSet", name]["spec"]["leaderWorkerTemplate"]


def _pod(objects, name):
    if name.endswith("-proxy"):
        return objects["Deployment", name]["spec"]["template"]
    return _group(objects, name)["workerTemplate"]


def _validate(manifest):
    if manifest["kind"] == "LeaderWorkerSet":
        template = manifest["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        manifest = {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": manifest["metadata"],
            "template": template,
        }
    kubernetes_validate.validate(manifest, KUBERNETES, strict=True)


@pytest.mark.parametrize(
    "path", [each for each in TOPOLOGIES if "v0" not in each.name], ids=lambda path: path.stem
)
def test_ready_manifests_match_their_schemas(path):
    objects = _objects(path)
    assert {kind for kind, _ in objects} == {
        "Service",
        "Deployment",
        "ConfigMap",
        "LeaderWorkerSet",
        "PodDisruptionBudget",
    }
    for manifest in objects.values():
        _validate(manifest)


def test_the_schemas_notice_a_misspelt_field(tmp_path):
    objects = _objects(edited("qwen-1p1d-a2", tmp_path))
    _group(objects, "qwen-1p1d-decode")["workerTemplate"]["spec"]["hostNetwrok"] = True
    with pytest.raises(kubernetes_validate.ValidationError, match="hostNetwrok"):
        _validate(objects["LeaderWorkerSet", "qwen-1p1d-decode"])


def test_an_instance_is_a_group_of_pods_on_the_hosts_network(tmp_path):
    options = {"npu_resource": "huawei.com/ascend-1980", "model_claim": "weights"}
    objects = _objects(edited("deepseek-2p1d-a3", tmp_path, name="ds", kubernetes=options))
    for name, replicas, size in (("ds-prefill", 2, 1), ("ds-decode", 1, 2)):
        _validate(manifest := objects["LeaderWorkerSet", name])
        pod = _group(objects, name)["workerTemplate"]["spec"]
        assert (manifest["spec"]["replicas"], _group(objects, name)["size"]) == (replicas, size)
        assert pod["hostNetwork"]
        assert pod["containers"][0]["resources"]["limits"] == {"huawei.com/ascend-1980": 16}
        assert {"name": "model", "persistentVolumeClaim": {"claimName": "weights"}} in pod["volumes"]


def test_instances_that_share_a_node_have_different_ports(tmp_path):
    objects = _objects(edited("qwen-1p1d-a2", tmp_path, name="q", prefill={"instances": 2}))
    pods = [
        _group(objects, name)["workerTemplate"]["spec"] for name in ("q-prefill", "q-prefill-s1", "q-decode")
    ]
    assert [pod["containers"][0]["ports"][0]["hostPort"] for pod in pods] == [7100, 7101, 7200]


def test_a_pod_finds_its_ranks_and_leader_and_values_stay_text(tmp_path):
    objects = _objects(
        edited("qwen3-235b-a3", tmp_path, name="q", env={"ODD": AWKWARD}, args={"odd": AWKWARD})
    )
    (tmp_path / "serve.sh").write_text(objects["ConfigMap", "q-decode"]["data"]["serve.sh"])
    from_kubernetes = {"HOST_IP": "192.0.2.7", "LWS_LEADER_ADDRESS": "localhost", "LWS_WORKER_INDEX": "1"}
    calls = calls_of(tmp_path / "serve.sh", 4, **from_kubernetes)
    assert [flag(call, "--data-parallel-rank") for call in calls] == ["4", "5", "6", "7"]
    for call in calls:
        assert (flag(call, "--host"), flag(call, "--data-parallel-address")) == ("192.0.2.7", "127.0.0.1")
        assert flag(call, "--odd") == call["env"]["ODD"] == AWKWARD
        extra = json.loads(flag(call, "--kv-transfer-config"))["kv_connector_extra_config"]
        assert (extra["proxy_ip"], extra["proxy_port"]) == ("q-register.default.svc", 8001)
    assert {"name": "register", "port": 8001} in objects["Service", "q"]["spec"]["ports"]


def test_engines_can_register_with_proxies_that_are_not_ready(tmp_path):
    objects = _objects(edited("cpu-2p2d", tmp_path, name="c", proxy={"replicas": 3}))
    pod, service = _pod(objects, "c-proxy"), objects["Service", "c-register"]["spec"]
    (container,) = pod["spec"]["containers"]
    assert objects["Deployment", "c-proxy"]["spec"]["replicas"] == 3
    assert [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("readiness", "liveness")] == [
        "/readiness",
        "/health",
    ]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert service["selector"] == pod["metadata"]["labels"]
    assert "publishNotReadyAddresses" not in objects["Service", "c"]["spec"]


@pytest.mark.parametrize("fields", [{}, {"drain_timeout_s": 900.5, "proxy": {"shutdown_timeout_s": 600}}])
def test_a_pod_outlives_its_drain(tmp_path, fields):
    objects = _objects(edited("cpu-2p2d", tmp_path, name="c", **fields))
    engine, proxy = (_pod(objects, name)["spec"] for name in ("c-decode", "c-proxy"))
    drain_s = re.search(r"supervise --timeout (\S+)", objects["ConfigMap", "c-decode"]["data"]["serve.sh"])[1]
    assert engine["terminationGracePeriodSeconds"] > float(drain_s) == fields.get("drain_timeout_s", 120)

    (container,), parser = proxy["containers"], argparse.ArgumentParser()
    proxy_command.add_arguments(parser)
    shutdown_s = parser.parse_args(container["command"][2:]).shutdown_timeout
    _, pause_s = container["lifecycle"]["preStop"]["exec"]["command"]
    assert proxy["terminationGracePeriodSeconds"] > int(pause_s) + shutdown_s


@pytest.mark.parametrize(("surge", "pace"), [(False, (0, 1)), (True, (1, 0))])
def test_pods_leave_one_at_a_time_and_a_lone_one_can_be_evicted(tmp_path, surge, pace):
    objects = _objects(edited("qwen-1p1d-a2", tmp_path, name="q", kubernetes={"surge": surge}))
    for name in ("q-proxy", "q-prefill", "q-decode"):
        budget = objects["PodDisruptionBudget", name]["spec"]
        assert budget["selector"]["matchLabels"] == _pod(objects, name)["metadata"]["labels"]
        assert (budget["maxUnavailable"], "minAvailable" in budget) == (1, False)
    engines = objects["LeaderWorkerSet", "q-decode"]["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"]
    assert (engines["maxSurge"], engines["maxUnavailable"]) == pace
    assert objects["Deployment", "q-proxy"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_pods_take_secrets_nodes_and_resources(tmp_path):
    npus = {"key": "npu", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}
    kubernetes = {
        "engines": {
            "secret_env": {"HF_TOKEN": {"name": "hub", "key": "token"}},
            "node_selector": {"example.com/npu": True, "rack": "010"},
            "tolerations": [npus],
            "resources": {"requests": {"cpu": 8}, "limits": {"memory": "64Gi"}},
        },
        "decode": {
            "secret_env": {"VLLM_API_KEY": {"name": "api"}},
            "node_selector": {"rack": "1e3"},
            "tolerations": [{"key": "decode", "value": "y"}],
            "resources": {"limits": {"memory": "128Gi"}},
        },
        "proxy": {"node_selector": {"front": ""}, "resources": {"requests": {"cpu": "500m"}}},
    }
    objects = _objects(edited("qwen-1p1d-a2", tmp_path, name="q", kubernetes=kubernetes))
    for manifest in objects.values():
        _validate(manifest)
    pods = [_pod(objects, f"q-{name}")["spec"] for name in ("prefill", "decode", "proxy")]
    assert [pod["nodeSelector"] for pod in pods] == [
        {"example.com/npu": "true", "rack": "010"},
        {"example.com/npu": "true", "rack": "1e3"},
        {"front": ""},
    ]
    assert [pod.get("tolerations") for pod in pods] == [[npus], [npus, {"key": "decode", "value": "y"}], None]
    _, decode, proxy = (pod["containers"][0] for pod in pods)
    assert proxy["resources"] == {"requests": {"cpu": "500m"}}
    assert decode["resources"] == {
        "requests": {"cpu": "8"},
        "limits": {"memory": "128Gi", "huawei.com/Ascend910": 1},
    }
    assert decode["env"][-2:] == [
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
        {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "api", "key": "VLLM_API_KEY"}}},
    ]


@pytest.mark.parametrize("namespace", ["n", "1e3", "null", "on"])
def test_a_name_that_yaml_could_mistake_is_quoted(tmp_path, namespace):
    files = manifests.files(load(edited("cpu-2p2d", tmp_path, kubernetes={"namespace": namespace})))
    assert not [text for text in files.values() if f"namespace: {namespace}\n" in text]


@pytest.mark.parametrize(
    ("less", "more"), [("200Gi", "256Gi"), ("1G", "1Gi"), ("500m", "1"), ("999", "1e3"), ("9k", "1M")]
)
def test_a_request_over_its_limit_is_refused(tmp_path, less, more):
    def with_amounts(request, limit):
        pods = {"engines": {"resources": {"limits": {"memory": limit}}}}
        pods["decode"] = {"resources": {"requests": {"memory": request}}}
        return load(edited("cpu-2p2d", tmp_path, kubernetes=pods))

    with_amounts(less, more)
    with pytest.raises(ConfigError, match=f"decode pods request {more} of memory"):
        with_amounts(more, less)
