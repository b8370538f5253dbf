"""The checks between hosts. Every rank runs them on the same reports, and so gets the same findings."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from msgspec import Struct, field

from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning
from ascend_kv.tools.doctor.scope import CheckScope, Worker

KeyT = TypeVar("KeyT", bound=Hashable)
ItemT = TypeVar("ItemT")


class RankReport(Struct):
    """The results of one rank's local checks, which it sends to all the other ranks."""

    host: str
    machine: str
    versions: dict[str, str]
    secret_digest: str = field(name="secret_mark")  # only a few bits of the hash
    workers: list[Worker] = field(name="seats")
    findings: list[Finding]
    mode: str | None = None  # LLMDataDist's


def check(scope: CheckScope, reports: list[RankReport]) -> Iterator[Finding]:
    yield from _check_absent_hosts(scope, reports)
    yield from _check_versions_and_secret(reports)
    yield from _check_modes(reports)
    yield from _check_machines(scope, reports)
    yield from _check_nics([worker for report in reports for worker in report.workers if worker.usable])


def _check_absent_hosts(scope: CheckScope, reports: list[RankReport]) -> Iterator[Finding]:
    hosts = (
        [host.address for host in scope.topology.hosts]
        if scope.topology and not scope.options.instance
        else []
    )
    if absent := [host for host in hosts if host not in {report.host for report in reports}]:
        remedy = f"start doctor on all {len(hosts)} hosts at once, with torchrun"
        yield warning("hosts", f"{', '.join(absent)} took no part, and went unchecked", remedy)


def _check_versions_and_secret(reports: list[RankReport]) -> Iterator[Finding]:
    for part in dict.fromkeys(part for report in reports for part in report.versions):
        hosts = _grouped((report.versions.get(part, "missing"), report.host) for report in reports)
        if len(hosts) > 1:
            where = "; ".join(f"{version} on {_listed(each)}" for version, each in hosts.items())
            yield warning("versions", f"{part} is {where}", "use one image and one driver on all hosts")
    if len(hosts := _grouped((report.secret_digest, report.host) for report in reports)) > 1:
        where = " and ".join(f"[{_listed(each)}]" for each in hosts.values())
        yield fault("secret", f"the secret differs between {where}", "copy one host's to all the others")


def _check_modes(reports: list[RankReport]) -> Iterator[Finding]:
    hosts = _grouped((report.mode, report.host) for report in reports if report.mode)
    if len(hosts) > 1:
        where = "; ".join(f"{mode} on {_listed(each)}" for mode, each in hosts.items())
        remedy = "give all CANN 9.1 and driver 25.5, and datadist_mode auto; or else set it to listen"
        yield fault("mode", f"LLMDataDist's mode is {where}, and unlike modes cannot link", remedy)
    elif hosts:
        yield ok("mode", f"LLMDataDist's mode is {next(iter(hosts))}")


def _check_machines(scope: CheckScope, reports: list[RankReport]) -> Iterator[Finding]:
    for together in _grouped((report.machine, report) for report in reports).values():
        addresses = dict.fromkeys(report.host for report in together)
        if scope.uses_device_network and len(addresses) > 1:
            yield warning(
                "address",
                f"{' and '.join(addresses)} are one machine, but LLMDataDist takes them for separate "
                "servers, so it will use RoCE and not HCCS",
                "give these containers or pods host networking and the same VLLM_HOST_IP",
            )
        workers = [worker for report in together for worker in report.workers if worker.physical is not None]
        pairs = [(p, d) for p in workers for d in workers if p.side != "decode" and d.side != "prefill"]
        if not scope.forces_roce and (apart := [(p, d) for p, d in pairs if p.physical in d.without_hccs]):
            message = "{} and {} have no HCCS between them".format(*apart[0])
            more = f", like {len(apart) - 1} more pairs" * (len(apart) > 1)
            yield fault("hccs", message + more, "set HCCL_INTRA_ROCE_ENABLE=1 for every engine")
        for number, claimants in _grouped((worker.physical, worker) for worker in workers).items():
            if len(claimants) > 1:
                for worker in claimants:
                    worker.usable = False
                who = " and ".join(f"{worker.name} on {worker.host}" for worker in claimants)
                remedy = "give each its own device; check ASCEND_RT_VISIBLE_DEVICES and the containers'"
                yield fault("devices", f"{who} claim the same NPU {number}", remedy)


def _check_nics(workers: list[Worker]) -> Iterator[Finding]:
    for ip, owners in _grouped((worker.ip, worker) for worker in workers if worker.ip).items():
        if len(owners) > 1:
            who = " and ".join(f"NPU {worker.physical} of {worker.host}" for worker in owners)
            yield fault("hccn", f"{who} have the same address {ip}", "give each device its own")
    switches = _grouped(
        ("on" if worker.tls else "off", worker) for worker in workers if worker.tls is not None
    )
    if len(switches) > 1:
        (rare, few), (usual, many) = sorted(switches.items(), key=lambda entry: len(entry[1]))
        yield fault(
            "tls",
            f"TLS is {usual} for {len(many)} devices, but {rare} for {_listed(map(str, few))}",
            f"run `hccn_tool -i N -tls -s enable {int(usual == 'on')}` for each of the latter",
        )
    elif switches:
        ((state, asked),) = switches.items()
        yield ok("tls", f"TLS is {state} for all {len(asked)} devices that report it")


def _grouped(pairs: Iterable[tuple[KeyT, ItemT]]) -> dict[KeyT, list[ItemT]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
