"""Kubernetes manifests: a LeaderWorkerSet for each side, and the proxy."""

import hashlib
from typing import Any

import yaml

from ascend_kv.tools.deploy import pods, scripts
from ascend_kv.tools.deploy.placement import EngineGroup, Placement
from ascend_kv.tools.deploy.pods import Manifest
from ascend_kv.tools.deploy.ports import GroupPorts
from ascend_kv.tools.deploy.topology import Topology
from ascend_kv.tools.deploy.written import MARK

_DNS_CACHE_S = 30  # CoreDNS, as kubeadm sets it up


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
    registration = _registration_service(topology)
    proxy_ip = "{name}.{namespace}.svc".format_map(registration["metadata"])
    objects = [_proxy_service(topology), registration, _proxy_deployment(topology)]
    for name, leaders in _sets(placement).items():
        script = scripts.for_pod(placement, leaders[0], proxy_ip)
        objects.append(_object(topology, "v1", "ConfigMap", name) | {"data": {"serve.sh": script}})
        objects.append(_leader_worker_set(topology, name, leaders, script))
    objects += [_disruption_budget(topology, component) for component in ("proxy", *topology.sides)]
    return {"kubernetes.yaml": _dump(objects), "kustomization.yaml": _dump([_kustomization(topology)])}


def _dump(objects: list[Manifest]) -> str:
    return f"{MARK}\n" + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False)


def _sets(placement: Placement) -> dict[str, list[EngineGroup]]:
    """Sorts the instances into LeaderWorkerSets, and returns each set's leaders by its name.

    Instances with equal ports are one set's replicas. Those that share a host differ in their ports.
    """
    sets = {}
    for side in placement.topology.sides:
        alike: dict[GroupPorts, list[EngineGroup]] = {}
        for group in placement.groups:
            if group.side == side and group.host_rank == 0:
                alike.setdefault(group.ports, []).append(group)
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


def _proxy_service(topology: Topology) -> Manifest:
    # Engines from older manifests register here, and go on doing so while the fleet is upgraded.
    ports = [{"name": "http", "port": topology.proxy.port}, _register_port(topology)]
    spec = {"selector": _pod_labels(topology, "proxy"), "ports": ports}
    return _object(topology, "v1", "Service", topology.name) | {"spec": spec}


def _registration_service(topology: Topology) -> Manifest:
    """Builds a name for every proxy's address, ready or not: none is ready until engines have registered."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _pod_labels(topology, "proxy"),
        "ports": [_register_port(topology)],
    }
    return _object(topology, "v1", "Service", f"{topology.name}-register") | {"spec": spec}


def _register_port(topology: Topology) -> Manifest:
    return {"name": "register", "port": topology.proxy.register_port}


def _proxy_deployment(topology: Topology) -> Manifest:
    labels = _pod_labels(topology, "proxy")
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }
    pod = pods.for_proxy(topology) | {"topologySpreadConstraints": [spread]}
    spec = {
        "replicas": len(topology.proxy_hosts),
        "strategy": {"type": "RollingUpdate", "rollingUpdate": _one_at_a_time(surge=True)},
        # One P and one D make a proxy ready. The other engines may take this long to learn its address.
        "minReadySeconds": _DNS_CACHE_S,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return _object(topology, "apps/v1", "Deployment", f"{topology.name}-proxy") | {"spec": spec}


def _leader_worker_set(topology: Topology, name: str, leaders: list[EngineGroup], script: str) -> Manifest:
    group = leaders[0]
    metadata = {
        "labels": _pod_labels(topology, group.side),
        # A changed ConfigMap alone would restart nothing.
        "annotations": {"ascend-kv/script-sha256": hashlib.sha256(script.encode()).hexdigest()},
    }
    template = {
        "size": group.num_hosts,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "workerTemplate": {"metadata": metadata, "spec": pods.for_engines(topology, group, name)},
    }
    pace = _one_at_a_time(surge=topology.kubernetes.surge)
    spec = {
        "replicas": len(leaders),
        "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": pace},
        "leaderWorkerTemplate": template,
    }
    return _object(topology, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name) | {"spec": spec}


def _one_at_a_time(*, surge: bool) -> Manifest:
    """Builds a rollout's pace. With `surge`, a replica stops only when its successor is ready."""
    return {"maxSurge": int(surge), "maxUnavailable": int(not surge)}


def _disruption_budget(topology: Topology, component: str) -> Manifest:
    spec = {
        "maxUnavailable": 1,  # minAvailable would hold up a node's drain for ever where there is one replica
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": {"matchLabels": _pod_labels(topology, component)},
    }
    name = f"{topology.name}-{component}"
    return _object(topology, "policy/v1", "PodDisruptionBudget", name) | {"spec": spec}
