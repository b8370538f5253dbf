"""The whole examination, as each rank of a launch goes through it."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from ascend_kv.base import net
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.tools import ranks
from ascend_kv.tools.child import Child
from ascend_kv.tools.doctor import agreement, host, matrix, npus, probes, software
from ascend_kv.tools.doctor.agreement import Report
from ascend_kv.tools.doctor.duty import Duty, Seat
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning


class Diagnosis(NamedTuple):
    findings: list[Finding]
    seats: list[Seat]
    pairs: list[matrix.Pair]


def examine(duty: Duty, place: ranks.Place | None) -> Diagnosis:
    """Every rank gets the same diagnosis."""
    with ExitStack() as stack:
        exchange: matrix.Exchange = lambda value, _: [value]  # noqa: E731
        if place:
            exchange = stack.enter_context(ranks.Ranks(place, "doctor", 2 * matrix.patience_s(duty))).exchange
        rank = place.rank if place else 0
        here = host.machine(), duty.address
        neighbours = [other for other, at in enumerate(exchange(here, tuple[str, str])) if at == here]
        reports = exchange(_examine_own(duty, place, neighbours.index(rank), len(neighbours)), Report)

        findings = [finding for report in reports for finding in report.findings]
        findings += agreement.check(duty, reports)
        seats = [seat for report in reports for seat in report.seats]
        first = sum(len(report.seats) for report in reports[:rank])
        outcome = matrix.Matrix(duty, seats, range(first, first + len(reports[rank].seats)), exchange).run()
    findings += _judge(duty, seats, outcome)
    pairs = sorted(outcome.pairs, key=lambda pair: (pair.decode, pair.prefill))
    return Diagnosis(list(dict.fromkeys(findings)), seats, pairs)


def _examine_own(duty: Duty, place: ranks.Place | None, turn: int, neighbours: int) -> Report:
    """The ranks of one host share out its seats, and the first of them checks the host itself."""
    versions = software.installed()
    findings = [] if turn else [*software.check(duty, versions), *host.check(duty)]
    inventory = None
    try:
        inventory = _take_inventory(duty)
    except (KVError, RuntimeError) as error:
        remedy = "check that `npu-smi info` lists the devices here, and that CANN's set_env.sh is sourced"
        findings.append(fault("devices", str(error), remedy))

    seats = duty.seats[turn::neighbours] if duty.topology else _free_seats(duty, place, inventory)
    if inventory:
        findings += npus.check(duty, seats, inventory)
    for seat in seats:
        seat.usable &= bool(inventory or not duty.on_npus) and net.is_ours(duty.address)
    mark = hashlib.sha256(b"doctor" + duty.settings.secret_bytes).hexdigest()[:4]
    located = [replace(finding, host=duty.address) for finding in findings]
    return Report(duty.address, host.machine(), versions, mark, seats, located)


def _take_inventory(duty: Duty) -> npus.Inventory | None:
    if not duty.on_npus:
        return None
    with Child(probes.Runtime, duty.options.emulate, timeout_s=matrix.patience_s(duty)) as runtime:
        inventory: npus.Inventory = runtime.inventory(needs_datadist=duty.uses_device_network)
    return inventory


def _free_seats(duty: Duty, place: ranks.Place | None, inventory: npus.Inventory | None) -> list[Seat]:
    """With no topology: one for each rank, or for a lone process all the devices. Each plays both sides."""
    chosen = duty.options.devices
    if place and place.size > 1:
        if chosen and place.local_rank >= len(chosen):
            raise ConfigError(f"--devices names {len(chosen)} NPUs, but this host has more ranks")
        named = {f"rank {place.rank}": chosen[place.local_rank] if chosen else place.local_rank}
    else:
        indices = chosen or range(inventory.size if inventory else 2)
        named = {f"process {number}": index for number, index in enumerate(indices)}
    return [Seat("both", duty.address, name, at if duty.on_npus else None) for name, at in named.items()]


def _judge(duty: Duty, seats: list[Seat], outcome: matrix.Outcome) -> Iterator[Finding]:
    for number, error in outcome.failed_starts.items():
        yield fault("links", f"{seats[number]} did not start: {error}", "a worker would fail the same way")
    failed = [pair for pair in outcome.pairs if pair.error]
    for pair in failed:
        owner, reader = seats[pair.prefill], seats[pair.decode]
        yield fault("links", f"{reader} cannot pull from {owner}: {pair.error}", _remedy(duty, owner, reader))
    if good := len(outcome.pairs) - len(failed):
        emulated = ", on the emulator" if duty.options.emulate else ""
        yield ok("links", f"{good} pairs moved {probes.BYTES >> 20} MiB twice with no wrong byte{emulated}")
    if untried := len(matrix.wanted_pairs(seats)) - len(outcome.pairs):
        yield warning("links", f"{untried} pairs were not tried", "mend the faults, and run doctor again")
    elif not outcome.pairs:
        yield warning("links", "there is no pair to try", "start doctor on all hosts at once, with torchrun")


def _remedy(duty: Duty, owner: Seat, reader: Seat) -> str:
    ends = duty.settings.port_range
    firewall = (
        f"let {reader.host} reach {f'ports {ends[0]}-{ends[1]}' if ends else 'any port'} of {owner.host}"
    )
    if not duty.uses_device_network:
        return f"{firewall}; between hosts, the transport must not be local"
    ping = f"hccn_tool -i {reader.physical} -ping -g address {owner.ip or 'DEVICE_IP'}"
    return f"on {reader.host}, try `{ping}` (-hccs_ping within an A3 super pod); and {firewall}"
