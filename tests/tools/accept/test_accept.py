"""`ascend-kv accept`, on the emulator."""

import re
from contextlib import ExitStack

import pytest

from ascend_kv.tools.accept import checks, subjects
from tests.cli.test_cli import cli
from tests.docs.pages import ROOT

NAMES = {check.__name__ for check in (*checks.ONCE, *checks.IN_EACH_MODE)}


def test_each_assumption_in_the_docs_has_a_check():
    section = (
        (ROOT / "docs/testing.md").read_text().partition("## Never run on hardware")[2].partition("\n## ")[0]
    )
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == NAMES


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("cann", "modes"), [("9.1", ["listen", "hixl (resource 1.3)"]), ("8.5", ["listen"])])
def test_it_tries_every_check_in_each_mode_and_says_that_it_was_emulated(tmp_path, cann, modes):
    report = cli("accept", "--emulate", cann, "--output", tmp_path / "report.md", "--json")
    assert report["modes"] == modes
    assert len(report["checks"]) == len(checks.ONCE) + len(checks.IN_EACH_MODE) * len(modes)
    assert {each["check"] for each in report["checks"] if each["verdict"] == "not tried"} == {"over_50_gb"}
    assert {(each["gb_per_s"], each["error"]) for each in report["routes"]} == {(None, None)}
    written = (tmp_path / "report.md").read_text()
    assert all(word in written for word in ("EMULATED", *NAMES))


class _Unsynchronised(subjects.BusyNode):
    def add_and_offer(self, times):
        subjects.npu.Device.fence = lambda device: lambda: None
        return super().add_and_offer(times)


def test_a_check_fails_where_its_assumption_does_not_hold(monkeypatch):
    monkeypatch.setattr(checks, "BusyNode", _Unsynchronised)
    with ExitStack() as children:
        assert checks.write_order(checks.Trial((0, 1), (), "9.1", "hixl", children)).verdict == "fails"


def test_it_never_overwrites_another_file(tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    error = cli("accept", "--emulate", "--output", tmp_path / "notes.md", "--json", status=2)["error"]
    assert "not an earlier report" in error
