"""Turns the arguments of `ascend-kv bench` into cases to measure, and rejects invalid combinations."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ascend_kv.errors import ConfigError
from ascend_kv.tools import ranks
from ascend_kv.tools.bench import launch, machine, models, trace, workloads
from ascend_kv.tools.bench.job import Job, TransportChoice
from ascend_kv.tools.bench.topology import Topology
from ascend_kv.tools.bench.workloads import KIB, MIB, Workload

SWEEP = "segments"
TRACE_MODEL = "qwen2.5-0.5b"  # its longest requests fit an ordinary host
_SWEPT_BYTES = [4 * KIB << doubling for doubling in range(10)]
_TOPOLOGY_OPTIONS = "topology", "prefill_tp", "decode_tp", "concurrency", "trace"

OnProgress = Callable[[float], None]


class Case(NamedTuple):
    """One measurement to take, which becomes one result in the report."""

    labels: dict[str, Any]  # the result's fields that are known before measuring
    measure: Callable[[OnProgress], dict[str, Any]]


def plan(args: Namespace) -> list[Case]:
    place = ranks.place()
    choices = list(_transport_choices(args, spans_hosts=bool(place and place.spans_hosts)))
    asks_for_topology = any(getattr(args, option) for option in _TOPOLOGY_OPTIONS)
    is_topology = bool(place or asks_for_topology or any(choice.api == "pipe" for choice in choices))
    if not is_topology and any(choice.on_npu and len(choice.devices) not in (0, 2) for choice in choices):
        raise ConfigError("without --topology, --devices takes two NPUs: the prefill's and the decode's")
    if args.write_profile:
        chosen, choices = _profile_workloads(args, choices[0]), choices[:1]
    else:
        defaults = [TRACE_MODEL if args.trace else "W2"] if is_topology else workloads.PATTERNS
        chosen = [
            one for name in args.workloads or defaults for one in _find_workloads(name, args, is_topology)
        ]
    if is_topology:
        return list(_topology_cases(args, chosen, choices))
    return [_pair_case(choice, workload, args.pulls) for workload, choice in product(chosen, choices)]


def _transport_choices(args: Namespace, *, spans_hosts: bool) -> Iterator[TransportChoice]:
    defaults = ["datadist"] if args.emulate else ["tcp"] if spans_hosts else ["local", "tcp"]
    settings = {
        "host": args.host or (None if spans_hosts else "127.0.0.1"),
        "threads": args.threads,
        "route": "direct" if args.write_profile else args.route,
        "datadist_mode": args.datadist_mode,
    }
    for transport in dict.fromkeys(args.transport or defaults):
        for api in ["pipe"] if transport == "pool" else dict.fromkeys(args.api or ["node"]):
            choice = TransportChoice(
                transport, api, False, args.emulate, settings, args.devices or (), args.device_ips or ()
            )
            if args.emulate and not choice.on_npu:
                raise ConfigError("--emulate goes only with --transport datadist or pool")
            if api == "pipe" and args.route != "auto":
                raise ConfigError("--route goes only with --api node; a pipe chooses its own")
            yield choice
            if (transport, api) == ("local", "node"):
                yield replace(choice, mapped=True)


def _find_workloads(name: str, args: Namespace, is_topology: bool) -> list[Workload]:
    if name.lower() == SWEEP:
        return [workloads.segments(size) for size in _SWEPT_BYTES]
    if name.upper() in workloads.PATTERNS:
        return [workloads.PATTERNS[name.upper()]]
    if args.tp and (args.prefill_tp or args.decode_tp):
        raise ConfigError("--tp takes one rank's share, so it cannot go with --prefill-tp or --decode-tp")
    return [models.find(name, args.tokens, args.tp or (1 if is_topology else None))]


def _profile_workloads(args: Namespace, choice: TransportChoice) -> list[Workload]:
    from ascend_kv.transports.datadist.profiles import SEGMENT_BYTES

    if args.workloads or len(args.transport or ()) != 1:
        raise ConfigError("--write-profile takes one --transport, and no workloads")
    is_one_pair = _topologies(args) == [Topology(1, 1)] and (args.concurrency or 1) == 1 and not args.trace
    if choice.api != "node" or not is_one_pair:
        raise ConfigError("--write-profile measures Node.pull between two ranks, one pull at a time")
    return [workloads.segments(size) for size in SEGMENT_BYTES]


def _labels(choice: TransportChoice, workload: Workload) -> dict[str, Any]:
    return {
        "workload": workload.name,
        "transport": choice.name,
        "api": choice.api,
        "segment_bytes": workload.segment_bytes,
        **({"cache": workload.summary} if workload.summary else {}),
    }


def _pair_case(choice: TransportChoice, workload: Workload, pulls: int | None) -> Case:
    """Returns a case that times `Node.pull` between one producer and one consumer on this host."""
    pulls = pulls or (1 if choice.emulate else 8 if workload.size >= MIB else 1000)
    if choice.on_npu or workload.bounded:
        pair = Topology(1, 1)
        job = Job(choice, pair, workload, pair.waves(workload, [workload.pulled] * pulls, concurrency=1))
        return Case(_labels(choice, workload), partial(launch.run, job))
    return Case(_labels(choice, workload), partial(_measure_on_host, choice, workload, pulls))


def _measure_on_host(
    choice: TransportChoice, workload: Workload, pulls: int, on_progress: OnProgress
) -> dict[str, Any]:
    """Measures with the harness, which puts no message of its own between small pulls."""
    needed = 2 * workload.blocks * sum(workload.block_bytes)
    machine.require_memory("this host", needed, machine.available_bytes())
    from ascend_kv.tools.bench import backends, harness  # imported late, because torch takes seconds

    backend = backends.NodeBackend(
        choice.name, mapped=choice.mapped, transport=choice.transport, **choice.settings
    )
    samples = harness.measure(backend, workload, pulls, on_progress)
    return {
        "bytes": workload.size,
        "pulls": pulls,
        "gb_per_s": samples.gb_per_s,
        "p50_ms": samples.percentile_s(50) * 1e3,
        "p99_ms": samples.percentile_s(99) * 1e3,
        "cpu_s_per_gb": samples.cpu_s_per_gb,
    }


def _topologies(args: Namespace) -> list[Topology]:
    sizes = args.prefill_tp or 1, args.decode_tp or 1
    return list(dict.fromkeys(Topology.parse(text, *sizes) for text in args.topology or ["1p1d"]))


def _topology_cases(
    args: Namespace, chosen: list[Workload], choices: list[TransportChoice]
) -> Iterator[Case]:
    prompts = trace.read(args.trace, args.pulls) if args.trace else []
    concurrency = args.concurrency or 1
    for workload, topology in product(chosen, _topologies(args)):
        if prompts and workload.strided:
            raise ConfigError(f"--trace needs a workload with tokens, which {SWEEP} is not")
        labels: dict[str, Any] = {
            "topology": str(topology),
            "prefill_tp": topology.prefill_tp,
            "decode_tp": topology.decode_tp,
            "concurrency": concurrency,
        }
        if prompts:
            counts = trace.missing_blocks(prompts, topology.decodes, workload.tokens_per_block)
            uncached = sum(-(-prompt.input_length // workload.tokens_per_block) for prompt in prompts)
            labels["trace"] = {"requests": len(prompts), "hit_rate": 1 - sum(counts) / uncached}
        else:
            waves = max(1 if args.emulate else 8 if workload.size >= MIB else 200, topology.prefills)
            counts = [workload.pulled] * (args.pulls or waves * concurrency) * topology.decodes
        for choice in choices:
            job = Job(choice, topology, workload, topology.waves(workload, counts, concurrency))
            yield Case(_labels(choice, workload) | labels, partial(launch.run, job))
