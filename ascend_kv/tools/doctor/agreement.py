"""The checks between hosts. Every rank runs them on the same reports, and so finds the same."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from msgspec import Struct

from ascend_kv.tools.doctor.duty import Duty, Seat
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning

KeyT = TypeVar("KeyT", bound=Hashable)
ItemT = TypeVar("ItemT")


class Report(Struct):
    """One rank's own results."""

    host: str
    machine: str
    versions: dict[str, str]
    secret_mark: str  # a few bits of its hash
    seats: list[Seat]
    findings: list[Finding]


def check(duty: Duty, reports: list[Report]) -> Iterator[Finding]:
    yield from _check_attendance(duty, reports)
    yield from _check_likeness(reports)
    yield from _check_machines(duty, reports)
    yield from _check_nics([seat for report in reports for seat in report.seats if seat.usable])


def _check_attendance(duty: Duty, reports: list[Report]) -> Iterator[Finding]:
    hosts = [host.address for host in duty.topology.hosts] if duty.topology else []
    if absent := [host for host in hosts if host not in {report.host for report in reports}]:
        remedy = f"start doctor on all {len(hosts)} hosts at once, with torchrun"
        yield warning("hosts", f"{', '.join(absent)} took no part, and went unchecked", remedy)


def _check_likeness(reports: list[Report]) -> Iterator[Finding]:
    for part in dict.fromkeys(part for report in reports for part in report.versions):
        hosts = _grouped((report.versions.get(part, "missing"), report.host) for report in reports)
        if len(hosts) > 1:
            where = "; ".join(f"{version} on {_listed(each)}" for version, each in hosts.items())
            yield warning("versions", f"{part} is {where}", "use one image and one driver on all hosts")
    if len(hosts := _grouped((report.secret_mark, report.host) for report in reports)) > 1:
        where = " and ".join(f"[{_listed(each)}]" for each in hosts.values())
        yield fault("secret", f"the secret differs between {where}", "copy one host's to all the others")


def _check_machines(duty: Duty, reports: list[Report]) -> Iterator[Finding]:
    for together in _grouped((report.machine, report) for report in reports).values():
        addresses = dict.fromkeys(report.host for report in together)
        if duty.uses_device_network and len(addresses) > 1:
            yield warning(
                "address",
                f"{' and '.join(addresses)} are one machine, but LLMDataDist takes them for separate "
                "servers, so it will use RoCE and not HCCS",
                "give these containers or pods host networking and the same VLLM_HOST_IP",
            )
        seats = [seat for report in together for seat in report.seats if seat.physical is not None]
        for number, rivals in _grouped((seat.physical, seat) for seat in seats).items():
            if len(rivals) > 1:
                for seat in rivals:
                    seat.usable = False
                who = " and ".join(f"{seat.name} on {seat.host}" for seat in rivals)
                remedy = "give each its own device; check ASCEND_RT_VISIBLE_DEVICES and the containers'"
                yield fault("devices", f"{who} claim the same NPU {number}", remedy)


def _check_nics(seats: list[Seat]) -> Iterator[Finding]:
    for ip, owners in _grouped((seat.ip, seat) for seat in seats if seat.ip).items():
        if len(owners) > 1:
            who = " and ".join(f"NPU {seat.physical} of {seat.host}" for seat in owners)
            yield fault("hccn", f"{who} have the same address {ip}", "give each device its own")
    switches = _grouped(("on" if seat.tls else "off", seat) for seat in seats if seat.tls is not None)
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
