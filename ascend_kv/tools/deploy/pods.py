"""The specs of the proxy's and the engines' pods."""

from math import ceil
from typing import Any

from ascend_kv.tools.deploy import proxies
from ascend_kv.tools.deploy.kubernetes_section import PodSettings
from ascend_kv.tools.deploy.placement import EngineGroup
from ascend_kv.tools.deploy.topology import Topology

Manifest = dict[str, Any]
_Volumes = dict[str, tuple[str, Manifest]]  # each one's mount path and source, by its name

_PROXY_SHUTDOWN_S = 25  # the default of --shutdown-timeout
_ENDPOINTS_UPDATE_S = 10
_PROXY_EXIT_S = 5
_ENGINE_EXIT_S = 60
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


def for_proxy(topology: Topology) -> Manifest:
    replica = proxies.replicas(topology)[0]._replace(host="0.0.0.0")
    container = {
        "name": "proxy",
        "image": _image(topology),
        "command": proxies.command(topology, replica),
        "env": [{"name": "TORCH_DEVICE_BACKEND_AUTOLOAD", "value": "0"}],  # its node may have no driver
        "ports": [
            {"name": "http", "containerPort": replica.port},
            {"name": "register", "containerPort": replica.register_port},
        ],
        "readinessProbe": _probe("/readiness", replica.port, 3) | {"periodSeconds": 2},
        "livenessProbe": _probe("/health", replica.port, 6),
        # SIGTERM closes the port at once, but nodes send to it until they hear that the pod is ending.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_ENDPOINTS_UPDATE_S)]}}},
    }
    shutdown_s = ceil(topology.proxy.shutdown_timeout_s or _PROXY_SHUTDOWN_S)
    grace = {"terminationGracePeriodSeconds": _ENDPOINTS_UPDATE_S + shutdown_s + _PROXY_EXIT_S}
    return grace | _pod(topology, topology.kubernetes.proxy, container, {})


def for_engines(topology: Topology, group: EngineGroup, config_map: str) -> Manifest:
    http = group.ports.http.start
    container = {
        "name": "vllm",
        "image": _image(topology),
        "command": ["bash", f"{_SCRIPTS}/serve.sh"],
        "env": [{"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}],
        # On the host's network, this keeps two pods with the same ports off one node.
        "ports": [{"name": "http", "containerPort": http, "hostPort": http, "protocol": "TCP"}],
        "startupProbe": _probe("/health", http, 360),  # an hour for the weights
        "readinessProbe": _probe("/health", http, 3),
        "livenessProbe": _probe("/health", http, 6),
    }
    if group.devices:
        container["resources"] = {"limits": {topology.kubernetes.npu_resource: len(group.devices)}}
    return {
        # LLMDataDist takes pods with different IPs for different machines, and would not use HCCS.
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "terminationGracePeriodSeconds": ceil(topology.drain_timeout_s) + _ENGINE_EXIT_S,
        **_pod(
            topology,
            topology.kubernetes.of_side(group.side),
            container,
            _engine_volumes(topology, config_map),
        ),
    }


def _pod(topology: Topology, settings: PodSettings, container: Manifest, volumes: _Volumes) -> Manifest:
    """Builds the spec of a pod with one container, to which it adds the secrets, resources and mounts."""
    if topology.secret:
        volumes = volumes | {"secret": (_SECRET, {"secret": {"secretName": topology.name}})}
        container["env"].append({"name": "ASCEND_KV_SECRET_FILE", "value": f"{_SECRET}/secret"})
    for variable, secret in settings.secret_env.items():
        reference = {"name": secret.name, "key": secret.key or variable}
        container["env"].append({"name": variable, "valueFrom": {"secretKeyRef": reference}})
    for kind, amounts in settings.resources:
        if amounts:
            container.setdefault("resources", {}).setdefault(kind, {}).update(amounts)
    container["volumeMounts"] = [
        {"name": name, "mountPath": path, "readOnly": "emptyDir" not in source}
        for name, (path, source) in volumes.items()
    ]
    scheduling = {
        "nodeSelector": settings.node_selector,
        "tolerations": [each.model_dump(exclude_none=True) for each in settings.tolerations],
    }
    return {
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL
        **{field: value for field, value in scheduling.items() if value},
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }


def _image(topology: Topology) -> str:
    tags = {"a2": f"v{topology.release}", "a3": f"v{topology.release}-a3", "cpu": "cpu"}
    return topology.kubernetes.image or f"ascend-kv:{tags[topology.hardware]}"


def _probe(path: str, port: int, failures: int) -> Manifest:
    request = {"path": path, "port": port}
    return {"httpGet": request, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": failures}


def _engine_volumes(topology: Topology, config_map: str) -> _Volumes:
    volumes: _Volumes = {
        "scripts": (_SCRIPTS, {"configMap": {"name": config_map}}),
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
