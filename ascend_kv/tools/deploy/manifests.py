"""Kubernetes manifests: a LeaderWorkerSet for each side, and the proxy."""

import hashlib
from typing import Any

import yaml

from ascend_kv.tools.deploy import scripts
from ascend_kv.tools.deploy.placement import EngineGroup, Placement
from ascend_kv.tools.deploy.topology import Topology

Manifest = dict[str, Any]

_SCRIPTS, _SECRET = "/etc/ascend-kv/scripts", "/etc/ascend-kv/secret"
_DRIVER_PATHS = {
    "hccn-conf": ("/etc/hccn.conf", "File"),
    "install-info": ("/etc/ascend_install.info", "File"),
    "dcmi": ("/usr/local/dcmi", "Directory"),
    "npu-smi": ("/usr/local/bin/npu-smi", "File"),
    "driver-libraries": ("/usr/local/Ascend/driver/lib64", "Directory"),
    "driver-version": ("/usr/local/Ascend/driver/version.info", "File"),
    "hccn-tool": ("/usr/local/Ascend/driver/tools/hccn_tool", "File"),
}


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes no aliases, and quotes the strings that Kubernetes would misread."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes reads y and n as booleans and 1e3 as a number, but PyYAML would not quote them.
        is_ambiguous = text.lower() in ("y", "n") or text[:1].isdigit()
        style = "|" if "\n" in text else '"' if is_ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def files(placement: Placement) -> dict[str, str]:
    """Returns the manifests by file name.

    The V0 pipe has none: it must be told its device IPs, and a pod's devices are not known beforehand.
    """
    topology = placement.topology
    if topology.uses_pipe:
        return {}
    objects = [_proxy_service(topology), _proxy_deployment(topology)]
    for name, leaders in _sets(placement).items():
        script = scripts.for_pod(
            placement, leaders[0], f"{topology.name}.{topology.kubernetes.namespace}.svc"
        )
        objects.append(_object(topology, "v1", "ConfigMap", name) | {"data": {"serve.sh": script}})
        objects.append(_leader_worker_set(topology, name, leaders, script))
    return {"kubernetes.yaml": _dump(objects), "kustomization.yaml": _dump([_kustomization(topology)])}


def _dump(objects: list[Manifest]) -> str:
    return f"{scripts.MARK}\n" + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False)


def _sets(placement: Placement) -> dict[str, list[EngineGroup]]:
    """Sorts the instances into LeaderWorkerSets, and returns each set's leaders by its name.

    Instances with equal ports are one set's replicas. Those that share a host differ in their ports.
    """
    sets = {}
    for side in placement.topology.sides:
        alike: dict[int, list[EngineGroup]] = {}
        for group in placement.groups:
            if group.side == side and group.host_rank == 0:
                alike.setdefault(group.ports.http.start, []).append(group)
        for index, leaders in enumerate(alike.values()):
            sets[f"{placement.topology.name}-{side}" + (f"-s{index}" if index else "")] = leaders
    return sets


def _object(topology: Topology, api_version: str, kind: str, name: str) -> Manifest:
    labels = {"app.kubernetes.io/instance": topology.name}
    metadata = {"name": name, "namespace": topology.kubernetes.namespace, "labels": labels}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _pod_labels(topology: Topology, component: str) -> dict[str, str]:
    return {"app.kubernetes.io/instance": topology.name, "app.kubernetes.io/component": component}


def _kustomization(topology: Topology) -> Manifest:
    """Builds the kustomization. It makes the Secret from the file `secret`, so no manifest holds that."""
    secret = {"name": topology.name, "files": ["secret"], "options": {"disableNameSuffixHash": True}}
    return {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "namespace": topology.kubernetes.namespace,
        "resources": ["kubernetes.yaml"],
    } | ({"secretGenerator": [secret]} if topology.secret else {})


def _pod(topology: Topology, container: Manifest, volumes: dict[str, tuple[str, Manifest]]) -> Manifest:
    """Builds the spec of a pod with one container. `volumes` has each volume's mount path and source."""
    if topology.secret:
        volumes = volumes | {"secret": (_SECRET, {"secret": {"secretName": topology.name}})}
        container["env"].append({"name": "ASCEND_KV_SECRET_FILE", "value": f"{_SECRET}/secret"})
    container["volumeMounts"] = [
        {"name": name, "mountPath": path, "readOnly": "emptyDir" not in source}
        for name, (path, source) in volumes.items()
    ]
    return {
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }


def _image(topology: Topology) -> str:
    tags = {"a2": f"v{topology.release}", "a3": f"v{topology.release}-a3", "cpu": "cpu"}
    return topology.kubernetes.image or f"ascend-kv:{tags[topology.hardware]}"


def _health(port: int, failures: int) -> Manifest:
    request = {"path": "/health", "port": port}
    return {"httpGet": request, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": failures}


def _proxy_ports(topology: Topology) -> dict[str, int]:
    return {"http": topology.proxy.port, "register": topology.proxy.register_port}


def _proxy_service(topology: Topology) -> Manifest:
    ports = [{"name": name, "port": port} for name, port in _proxy_ports(topology).items()]
    spec = {"selector": _pod_labels(topology, "proxy"), "ports": ports}
    return _object(topology, "v1", "Service", topology.name) | {"spec": spec}


def _proxy_deployment(topology: Topology) -> Manifest:
    container = {
        "name": "proxy",
        "image": _image(topology),
        "command": scripts.proxy_command(topology, "0.0.0.0"),
        "env": [{"name": "TORCH_DEVICE_BACKEND_AUTOLOAD", "value": "0"}],  # its node may have no driver
        "ports": [{"name": name, "containerPort": port} for name, port in _proxy_ports(topology).items()],
        # Not the proxy's own readiness, which waits for engines that register through the Service.
        "readinessProbe": _health(topology.proxy.port, 3),
        "livenessProbe": _health(topology.proxy.port, 6),
    }
    labels = _pod_labels(topology, "proxy")
    template = {"metadata": {"labels": labels}, "spec": _pod(topology, container, {})}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    return _object(topology, "apps/v1", "Deployment", f"{topology.name}-proxy") | {"spec": spec}


def _leader_worker_set(topology: Topology, name: str, leaders: list[EngineGroup], script: str) -> Manifest:
    group = leaders[0]
    metadata = {
        "labels": _pod_labels(topology, group.side),
        # A changed ConfigMap alone would restart nothing.
        "annotations": {"ascend-kv/script-sha256": hashlib.sha256(script.encode()).hexdigest()},
    }
    # LLMDataDist takes pods with different IPs for different machines, and would not use HCCS between them.
    network = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    pod = network | _pod(topology, _engine_container(topology, group), _engine_volumes(topology, name))
    template = {
        "size": group.num_hosts,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "workerTemplate": {"metadata": metadata, "spec": pod},
    }
    spec = {"replicas": len(leaders), "leaderWorkerTemplate": template}
    return _object(topology, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name) | {"spec": spec}


def _engine_container(topology: Topology, group: EngineGroup) -> Manifest:
    http = group.ports.http.start
    container = {
        "name": "vllm",
        "image": _image(topology),
        "command": ["bash", f"{_SCRIPTS}/serve.sh"],
        "env": [{"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}],
        # On the host's network, this keeps two pods with the same ports off one node.
        "ports": [{"name": "http", "containerPort": http, "hostPort": http, "protocol": "TCP"}],
        "startupProbe": _health(http, 360),  # an hour for the weights
        "readinessProbe": _health(http, 3),
        "livenessProbe": _health(http, 6),
    }
    limits = {topology.kubernetes.npu_resource: len(group.devices)}
    return container | ({"resources": {"limits": limits}} if group.devices else {})


def _engine_volumes(topology: Topology, name: str) -> dict[str, tuple[str, Manifest]]:
    volumes: dict[str, tuple[str, Manifest]] = {
        "scripts": (_SCRIPTS, {"configMap": {"name": name}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    }
    on_host = dict(_DRIVER_PATHS) if topology.on_npus else {}
    if claim := topology.kubernetes.model_claim:
        volumes["model"] = topology.model, {"persistentVolumeClaim": {"claimName": claim}}
    elif topology.model.startswith("/"):
        on_host["model"] = topology.model, "Directory"
    for volume, (path, kind) in on_host.items():
        volumes[volume] = path, {"hostPath": {"path": path, "type": kind}}
    return volumes
