import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak.run import RIGS, soak
from tests.faults.sabotage import (
    hide_gaps,
    hide_restarts,
    remove_the_check_after_the_read,
    trust_unconfirmed_transfers,
)

SHORT = {"transfers": 500, "faults": 9, "seed": 1}
LONG = {"transfers": 100_000 // len(RIGS), "faults": 500 // len(RIGS), "seed": 0}


@pytest.mark.parametrize(
    "rig", [pytest.param(rig, marks=[pytest.mark.slow] * RIGS[rig].is_pipe) for rig in RIGS]
)
def test_a_short_soak(rig):
    report = soak(RIGS[rig], **SHORT)
    assert report.problems == []
    assert len(report.faults) == 9


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_long_soak():
    command = [sys.executable, "-m", "benchmarks.soak", "--json"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    by_rig = json.loads(finished.stdout)
    reports = by_rig.values()
    assert [problem for report in reports for problem in report["problems"]] == []
    assert sum(report["outcomes"]["right"] for report in reports) >= 100_000
    assert sum(sum(report["faults"].values()) for report in reports) >= 500
    assert all(report["growth"] or RIGS[rig].is_pipe for rig, report in by_rig.items())
    assert finished.returncode == 0


@pytest.mark.parametrize("length", [SHORT, pytest.param(LONG, marks=pytest.mark.slow)], ids=["short", "long"])
@pytest.mark.parametrize(
    "unguarded",
    [("datadist-emulated", "local-mapped"), ("split-datadist-emulated", "split-mapped")],
    ids=["nodes", "split"],
)
def test_without_the_check_after_the_read_it_finds_wrong_bytes(unguarded, length):
    # Nothing else stops a reader that maps the memory, or links to it. Timing decides which shows it first.
    rigs = [RIGS[name]._replace(prepare=remove_the_check_after_the_read) for name in unguarded]
    assert any("wrong bytes" in " ".join(soak(rig, **length).problems) for rig in rigs)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("rig", ["local-mapped", "split-mapped"])
def test_without_the_stores_confirmation_it_finds_wrong_bytes(rig):
    unguarded = RIGS[rig]._replace(prepare=trust_unconfirmed_transfers)
    assert "wrong bytes" in " ".join(soak(unguarded, transfers=50_000, faults=400, seed=0).problems)


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["pipe-tcp", "pipe-pool-emulated"])
@pytest.mark.parametrize("sabotage", [hide_restarts, hide_gaps])
def test_without_a_report_it_finds_a_silent_gap(rig, sabotage):
    assert "silent gap" in " ".join(soak(RIGS[rig]._replace(prepare=sabotage), **LONG).problems)
