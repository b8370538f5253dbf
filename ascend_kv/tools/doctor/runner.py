"""Runs all of doctor's checks in order, on each rank of a launch."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from ascend_kv.base import net, versions
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.tools import ranks
from ascend_kv.tools.child import Child
from ascend_kv.tools.doctor import cross_host, fleet, host, matrix, npus, probes, software
from ascend_kv.tools.doctor.cross_host import RankReport
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning
from ascend_kv.tools.doctor.scope import CheckScope, Worker
from ascend_kv.transports.datadist import devices

_AS_IT_SAYS = "do as that message says"
_NAMES_A_SETTING = re.compile("datadist_mode|HCCL_INTRA_ROCE_ENABLE|same NPU")


class Results(NamedTuple):
    """The findings, workers and tested pairs of all ranks."""

    findings: list[Finding]
    workers: list[Worker]
    pairs: list[matrix.Pair]


def run_checks(scope: CheckScope, place: ranks.Place | None) -> Results:
    """Runs the local checks, those between hosts, and the transfers. All ranks get the same results."""
    with ExitStack() as stack:
        exchange: matrix.Exchange = lambda value, _: [value]  # noqa: E731
        if place:
            exchange = stack.enter_context(
                ranks.Ranks(place, "doctor", 2 * matrix.step_timeout_s(scope))
            ).exchange
        rank = place.rank if place else 0
        here = devices.machine(), scope.address
        neighbours = [other for other, at in enumerate(exchange(here, tuple[str, str])) if at == here]
        reports = exchange(
            _check_this_rank(scope, place, neighbours.index(rank), len(neighbours)), RankReport
        )

        findings = [finding for report in reports for finding in report.findings]
        findings += cross_host.check(scope, reports)
        workers = [worker for report in reports for worker in report.workers]
        first = sum(len(report.workers) for report in reports[:rank])
        running = (
            fleet.find(scope, scope.topology)
            if scope.topology and scope.options.instance
            else fleet.RunningStores({}, [])
        )
        ours = range(first, first + len(reports[rank].workers))
        outcome = matrix.Matrix(scope, workers, ours, exchange).run(running.stores)
    findings += [*_link_findings(scope, workers, outcome), *_fleet_findings(workers, running, outcome)]
    pairs = sorted(outcome.pairs, key=lambda pair: (pair.decode, pair.prefill))
    return Results(list(dict.fromkeys(findings)), workers, pairs)


def _check_this_rank(
    scope: CheckScope, place: ranks.Place | None, host_rank: int, neighbours: int
) -> RankReport:
    """Runs one rank's local checks.

    The ranks of a host divide its workers among them, and the first also checks the host itself.
    """
    installed = versions.installed()
    findings = [] if host_rank else [*software.check(scope, installed), *host.check(scope)]
    inventory = None
    try:
        inventory = _take_inventory(scope)
    except (KVError, RuntimeError) as error:
        remedy = "check that `npu-smi info` lists the devices here, and that CANN's set_env.sh is sourced"
        findings.append(fault("devices", str(error), remedy))

    workers = (
        scope.workers[host_rank::neighbours] if scope.topology else _default_workers(scope, place, inventory)
    )
    if inventory:
        findings += npus.check(scope, workers, inventory)
    for worker in workers:
        worker.usable &= bool(inventory or not scope.on_npus) and net.is_ours(scope.address)
    digest = hashlib.sha256(b"doctor" + scope.settings.secret_bytes).hexdigest()[:4]
    located = [replace(finding, host=scope.address) for finding in findings]
    return RankReport(
        scope.address, devices.machine(), installed, digest, workers, located, inventory and inventory.mode
    )


def _take_inventory(scope: CheckScope) -> npus.Inventory | None:
    if not scope.on_npus:
        return None
    with Child(probes.Runtime, scope.options.emulate, timeout_s=matrix.step_timeout_s(scope)) as runtime:
        inventory: npus.Inventory = runtime.inventory(
            scope.settings,
            needs_datadist=scope.uses_device_network,
            needs_mode=scope.uses_device_network and not scope.uses_pool,
        )
    return inventory


def _default_workers(
    scope: CheckScope, place: ranks.Place | None, inventory: npus.Inventory | None
) -> list[Worker]:
    """Makes up workers when there is no topology: one per rank, or one per device for a lone process.

    Each acts as both prefill and decode.
    """
    chosen = scope.options.devices
    if place and place.size > 1:
        if chosen and place.local_rank >= len(chosen):
            raise ConfigError(f"--devices names {len(chosen)} NPUs, but this host has more ranks")
        named = {f"rank {place.rank}": chosen[place.local_rank] if chosen else place.local_rank}
    else:
        indices = chosen or range(inventory.size if inventory else 2)
        named = {f"process {number}": index for number, index in enumerate(indices)}
    return [Worker("both", scope.address, name, at if scope.on_npus else None) for name, at in named.items()]


def _link_findings(scope: CheckScope, workers: list[Worker], outcome: matrix.Outcome) -> Iterator[Finding]:
    for number, error in outcome.failed_starts.items():
        yield fault("links", f"{workers[number]} did not start: {error}", "a worker would fail the same way")
    failed = [pair for pair in outcome.pairs if pair.error]
    for pair in failed:
        owner, reader = workers[pair.prefill], workers[pair.decode]
        remedy = _AS_IT_SAYS if _NAMES_A_SETTING.search(pair.error or "") else _remedy(scope, owner, reader)
        yield fault("links", f"{reader} cannot pull from {owner}: {pair.error}", remedy)
    if good := len(outcome.pairs) - len(failed):
        emulated = ", on the emulator" if scope.options.emulate else ""
        yield ok("links", f"{good} pairs moved {probes.BYTES >> 20} MiB twice with no wrong byte{emulated}")
    if untried := len(matrix.wanted_pairs(workers)) - len(outcome.pairs):
        yield warning("links", f"{untried} pairs were not tried", "mend the faults, and run doctor again")
    elif not (outcome.pairs or scope.options.instance):
        yield warning("links", "there is no pair to try", "start doctor on all hosts at once, with torchrun")


def _fleet_findings(
    workers: list[Worker], running: fleet.RunningStores, outcome: matrix.Outcome
) -> Iterator[Finding]:
    yield from running.findings
    for number, errors in outcome.failed_links.items():
        for name, error in errors.items():
            yield fault("fleet", f"{workers[number]} cannot link to {name}: {error}", _AS_IT_SAYS)
    if good := sum(len(running.stores) - len(errors) for errors in outcome.failed_links.values()):
        yield ok("fleet", f"{good} links to running workers were made; no bytes were moved over them")


def _remedy(scope: CheckScope, owner: Worker, reader: Worker) -> str:
    ends = scope.settings.port_range
    firewall = (
        f"let {reader.host} reach {f'ports {ends[0]}-{ends[1]}' if ends else 'any port'} of {owner.host}"
    )
    if not scope.uses_device_network:
        return f"{firewall}; between hosts, the transport must not be local"
    ping = f"hccn_tool -i {reader.physical} -ping -g address {owner.ip or 'DEVICE_IP'}"
    return f"on {reader.host}, try `{ping}` (-hccs_ping within an A3 super pod); and {firewall}"
