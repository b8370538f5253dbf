"""Manifests against Kubernetes' schemas. No package carries LeaderWorkerSet's, so its pods stand for it."""

import json

import kubernetes_validate
import pytest
import yaml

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
    assert {kind for kind, _ in objects} == {"Service", "Deployment", "ConfigMap", "LeaderWorkerSet"}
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
        assert (extra["proxy_ip"], extra["proxy_port"]) == ("q.default.svc", 8001)
    assert {"name": "register", "port": 8001} in objects["Service", "q"]["spec"]["ports"]


@pytest.mark.parametrize("namespace", ["n", "1e3", "null", "on"])
def test_a_name_that_yaml_could_mistake_is_quoted(tmp_path, namespace):
    files = manifests.files(load(edited("cpu-2p2d", tmp_path, kubernetes={"namespace": namespace})))
    assert not [text for text in files.values() if f"namespace: {namespace}\n" in text]
