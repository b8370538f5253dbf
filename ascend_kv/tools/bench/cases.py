"""Turns the arguments of `ascend-kv bench` into cases to measure, and rejects invalid combinations."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ascend_kv.errors import ConfigError
from ascend_kv.tools import ranks
from ascend_kv.tools.bench import launch, trace, workloads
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
    if place or asks_for_topology or any(choice.api == "pipe" for choice in choices):
        return list(_topology_cases(args, choices))
    if args.devices and len(args.devices) != 2:
        raise ConfigError("without --topology, --devices takes two NPUs: the prefill's and the decode's")
    if args.write_profile:
        chosen, choices = _profile_workloads(args), choices[:1]
    else:
        chosen = [one for name in args.workloads or workloads.PATTERNS for one in _find_workloads(name, args)]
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


def _find_workloads(name: str, args: Namespace) -> list[Workload]:
    if name.lower() == SWEEP:
        return [workloads.segments(size) for size in _SWEPT_BYTES]
    return [workloads.find(name, args.tokens, args.tp)]


def _profile_workloads(args: Namespace) -> list[Workload]:
    from ascend_kv.transports.datadist.profiles import SEGMENT_BYTES

    if args.workloads or len(args.transport or ()) != 1:
        raise ConfigError("--write-profile takes one --transport, and no workloads")
    return [workloads.segments(size) for size in SEGMENT_BYTES]


def _labels(choice: TransportChoice, workload: Workload) -> dict[str, Any]:
    return {"workload": workload.name, "transport": choice.name, "api": choice.api}


def _pair_case(choice: TransportChoice, workload: Workload, pulls: int | None) -> Case:
    """Returns a case that times `Node.pull` between one producer and one consumer."""
    pulls = pulls or (1 if choice.emulate else 8 if workload.size >= MIB else 1000)
    segment_bytes = sum(workload.block_bytes) // len(workload.block_bytes)
    labels = {**_labels(choice, workload), "segment_bytes": segment_bytes}
    return Case(labels, partial(_measure_pair, choice, workload, pulls))


def _measure_pair(
    choice: TransportChoice, workload: Workload, pulls: int, on_progress: OnProgress
) -> dict[str, Any]:
    from ascend_kv.tools.bench import backends, harness  # imported late, because torch takes seconds

    backend = backends.NodeBackend(
        choice.name, mapped=choice.mapped, transport=choice.transport, **choice.settings
    )
    if choice.on_npu:
        prefill, decode = choice.devices or (0, 1)
        backend = backends.DatadistBackend((prefill, decode), choice.emulate, **choice.settings)
    samples = harness.measure(backend, workload, pulls, on_progress)
    speeds = {
        "gb_per_s": samples.gb_per_s,
        "p50_ms": samples.percentile_s(50) * 1e3,
        "p99_ms": samples.percentile_s(99) * 1e3,
        "cpu_s_per_gb": samples.cpu_s_per_gb,
    }
    return {"bytes": workload.size, "pulls": pulls, **(dict.fromkeys(speeds) if choice.emulate else speeds)}


def _topology_cases(args: Namespace, choices: list[TransportChoice]) -> Iterator[Case]:
    if args.tp:
        raise ConfigError("a topology takes --prefill-tp and --decode-tp, not --tp")
    if args.write_profile or SWEEP in map(str.lower, args.workloads):
        raise ConfigError("segment sizes are measured by Node.pull alone: no topology, pipe or torchrun")
    prompts = trace.read(args.trace, args.pulls) if args.trace else []
    names = args.workloads or [TRACE_MODEL if prompts else "W2"]
    texts = args.topology or ["1p1d"]
    topologies = dict.fromkeys(Topology.parse(t, args.prefill_tp or 1, args.decode_tp or 1) for t in texts)
    concurrency = args.concurrency or 1
    for workload, topology in product(
        [workloads.find(name, args.tokens, tp=1) for name in names], topologies
    ):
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
