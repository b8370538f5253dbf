"""The benchmark's schedules, traces and statistics, with no process started."""

import json
from functools import partial

import numpy as np
import pytest

from ascend_kv import KVError
from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError
from ascend_kv.tools.bench import stats, tensors, trace, workloads
from ascend_kv.tools.bench.job import Job, RankInfo, TransportChoice, WaveTiming
from ascend_kv.tools.bench.topology import Topology
from ascend_kv.tools.bench.workloads import Workload

GB = Workload("GB", (10**9,), blocks=1, pulled=1)


def test_each_decode_reads_from_the_prefills_round_robin():
    waves = Topology.parse("2P4D").waves(GB, [1] * 8, concurrency=1)
    assert [[(flow.src, flow.dst) for flow in wave.flows] for wave in waves] == [
        [(0, 2), (1, 3), (0, 4), (1, 5)],
        [(1, 2), (0, 3), (1, 4), (0, 5)],
    ]


@pytest.mark.parametrize("heads", [1, 2, 8])
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (2, 1), (4, 4), (16, 2), (4, 16)])
def test_each_decode_rank_reads_exactly_its_heads(heads, prefill_tp, decode_tp):
    workload = Workload("heads", (64 * heads,), blocks=1, pulled=1, heads=heads)
    (wave,) = Topology(1, 1, prefill_tp, decode_tp).waves(workload, [1], concurrency=1)
    for rank in range(decode_tp):
        flows, wanted = (
            [flow for flow in wave.flows if flow.dst == prefill_tp + rank],
            workload.heads_of(rank, decode_tp),
        )
        assert {head for flow in flows for head in workload.heads_of(flow.src, prefill_tp)} >= set(wanted)
        assert sum(flow.size for flow in flows) == 64 * len(wanted)


def test_only_a_decodes_own_earlier_prefixes_are_hits():
    prompts = [(1100, (1, 2, 3)), (600, (1, 4)), (1500, (1, 2, 5)), (600, (1, 4)), (1024, (9, 2))]
    prompts = [trace.Prompt(*prompt) for prompt in prompts]
    assert trace.missing_blocks(prompts, decodes=1, tokens_per_block=128) == [9, 1, 4, 0, 8]
    assert trace.missing_blocks(prompts, decodes=2, tokens_per_block=128) == [9, 5, 4, 0, 8]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"input_length": 5}\n\n{"input_length": -1}', "line 3: Expected `int` >= 0"),
        ("{", "line 1"),
        (json.dumps({"prompt": "x"}), "missing required field `input_length`"),
        ("\n", "no request"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_number(tmp_path, text, cause):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        trace.read(tmp_path / "trace")


def _summary(clocks, *decode_timings):
    topology = Topology(1, 2)
    job = Job(TransportChoice("tcp"), topology, GB, topology.waves(GB, [1, 1], concurrency=1))
    infos = [RankInfo(clock, clock, "cpu", Address(clock, 1), None, 0) for clock in clocks]
    return stats.summarize(job, infos, [[WaveTiming(None, {}, 1)], *([one] for one in decode_timings)])


def test_readers_that_take_turns_do_not_count_as_simultaneous():
    result = _summary("aaa", WaveTiming(10, {0: 11}, 1), WaveTiming(11, {1: 12}, 1))
    assert [pair["gb_per_s"] for pair in result["pairs"]] == [1, 0.5]
    assert (result["gb_per_s"], result["p50_ms"], result["cpu_s_per_gb"]) == (1, 1500, 1.5)
    assert result["fairness"] == pytest.approx(0.5 / 0.75)


def test_two_hosts_clocks_are_never_compared():
    result = _summary("abc", WaveTiming(10, {0: 11}, 1), WaveTiming(5000, {1: 5001}, 1))
    assert (result["gb_per_s"], result["fairness"]) == (2, 1)


@pytest.mark.parametrize(("heads", "owner"), [(range(4, 8), 0), (range(4), 1)])
def test_another_ranks_heads_or_another_instances_blocks_are_noticed(heads, owner):
    make = partial(tensors.StampedCaches, workloads.PATTERNS["W5"], partial(tensors.allocate, None, False))
    ours, theirs, block = make(range(4)), make(heads), np.array([0])
    ours.stamp(0)
    ours.verify_and_clear(block, block, 0)
    theirs.stamp(owner)
    ours.tensors[0].copy_(theirs.tensors[0])
    with pytest.raises(KVError, match="wrong bytes"):
        ours.verify_and_clear(block, block, 0)
