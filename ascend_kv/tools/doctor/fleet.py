"""Finds the stores of a running fleet's prefill workers, to which a new instance must be able to link."""

from contextlib import closing
from typing import NamedTuple

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Caller
from ascend_kv.discovery.registration import ListStores
from ascend_kv.errors import KVError
from ascend_kv.tools import proxy_status
from ascend_kv.tools.deploy.topology import Topology
from ascend_kv.tools.doctor.findings import Finding, fault, warning
from ascend_kv.tools.doctor.scope import CheckScope


class RunningStores(NamedTuple):
    """Each store's metadata by its worker's name, and what kept others from being found."""

    stores: dict[str, bytes]
    findings: list[Finding]


def find(scope: CheckScope, topology: Topology) -> RunningStores:
    found = RunningStores({}, [])
    url = f"http://{topology.proxy_host}:{topology.proxy.port}"
    try:
        instances = proxy_status.fetch(url, scope.settings.secret_bytes)["instances"]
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
