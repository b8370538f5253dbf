"""Finds the stores of a running fleet's prefill workers, to which a new instance must be able to link."""

from contextlib import closing, suppress
from typing import Any, NamedTuple

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Caller
from ascend_kv.discovery.registration import ListStores
from ascend_kv.errors import KVError
from ascend_kv.tools import proxy_status
from ascend_kv.tools.deploy import proxies
from ascend_kv.tools.deploy.topology import Topology
from ascend_kv.tools.doctor.findings import Finding, fault, warning
from ascend_kv.tools.doctor.scope import CheckScope


class RunningStores(NamedTuple):
    """Each store's metadata by its worker's name, and what kept others from being found."""

    stores: dict[str, bytes]
    findings: list[Finding]


def find(scope: CheckScope, topology: Topology) -> RunningStores:
    found = RunningStores({}, [])
    try:
        url, instances = _ask_any_proxy(topology, scope.settings.secret_bytes)
    except KVError as error:
        found.findings.append(fault("fleet", str(error), "start proxy.sh, or leave out --instance"))
        return found
    servers = {server["address"]: each["address"] for each in instances for server in each["books"]}
    with closing(Caller(scope.settings)) as caller:
        answers = {
            name: caller.call(Address.parse(at), ListStores(), list[bytes]) for at, name in servers.items()
        }
        for name, answer in answers.items():
            if answer.exception() or not answer.result():
                message = (
                    f"the P at {name} does not list its workers: {answer.exception() or 'it has none yet'}"
                )
                found.findings.append(warning("fleet", message, "wait until it serves, or upgrade it"))
            else:
                named = (f"worker {rank} of the running P at {name}" for rank in range(len(answer.result())))
                found.stores.update(zip(named, answer.result(), strict=True))
    if not servers:
        found.findings.append(warning("fleet", f"the proxy at {url} knows no P", "start one, and try again"))
    return found


def _ask_any_proxy(topology: Topology, secret: bytes) -> tuple[str, list[dict[str, Any]]]:
    """Returns the URL of the first proxy that answers, and its instances."""
    *others, last = (replica.url for replica in proxies.replicas(topology))
    for url in others:
        with suppress(KVError):
            return url, proxy_status.fetch(url, secret)["instances"]
    return last, proxy_status.fetch(last, secret)["instances"]
