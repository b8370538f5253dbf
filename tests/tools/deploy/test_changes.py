"""Running `deploy` again: what stays, what moves, and what it says."""

import argparse
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from ascend_kv.cli import deploy
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import written
from ascend_kv.tools.deploy.placement import load
from tests.compat.releases import RELEASES, folder_of

from .fleets import READY, TOPOLOGIES, deployed, edited

HOSTS = [f"192.0.2.{number}" for number in range(1, 41)]
_SIDES = st.fixed_dictionaries(
    {"instances": st.integers(1, 3), "dp": st.sampled_from([1, 2, 3]), "tp": st.sampled_from([1, 2, 4])}
)


def _fleet(folder, prefill, decode, hosts=2, **fields):
    return edited("qwen-1p1d-a2", folder, hosts=HOSTS[:hosts], prefill=prefill, decode=decode, **fields)


def _deploy(*words):
    """Runs the command in this process, and returns its report as `--json` gives it."""
    deploy.add_arguments(parser := argparse.ArgumentParser())
    return json.loads(json.dumps(deploy.run(parser.parse_args(map(str, words)))))


def _places(placement):
    return {group.name: group.place for group in placement.groups}


def _column(report, key):
    return {row["script"].removesuffix(".sh"): row[key] for row in report["scripts"]}


@pytest.mark.parametrize("path", TOPOLOGIES, ids=lambda path: path.stem)
def test_the_scripts_tell_their_places(path):
    assert written.places(written.default_folder(path)) == _places(load(path, {}))


def test_the_topologys_text_is_not_taken_for_a_place(tmp_path):
    text = '\n# Decode instance 0 of x. Run it on 192.0.2.9.\n    "$@"\n}\nserve 1 2 "$@"\n'
    path = _fleet(tmp_path, {}, {"dp": 2}, env={"ODD": text}, args={"odd": text})
    assert written.places(deployed(path)) == _places(load(path, {}))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    sides=st.fixed_dictionaries({"prefill": _SIDES, "decode": _SIDES}),
    growth=st.lists(st.sampled_from(["prefill", "decode"]), min_size=1, max_size=3),
    hardware=st.sampled_from(["a2", "a3"]),
)
def test_growth_moves_nothing_and_gives_nothing_out_twice(tmp_path_factory, sides, growth, hardware):
    folder = tmp_path_factory.getbasetemp()
    places = _places(load(_fleet(folder, **sides, hosts=18, hardware=hardware), {}))
    for step, side in enumerate(growth, 1):
        sides[side]["instances"] += 1
        placement = load(_fleet(folder, **sides, hosts=18 + 3 * step, hardware=hardware), places)
        before, places = places, _places(placement)
        assert before.items() < places.items()
    for taken in (
        [(group.host.address, device) for group in placement.groups for device in group.devices],
        [(group.host.address, port) for group in placement.groups for run in group.ports for port in run],
    ):
        assert len(taken) == len(set(taken))


def test_a_larger_host_does_not_reshape_an_instance(tmp_path):
    small = [{"address": address, "devices": "0-3"} for address in HOSTS[:3]]
    before = written.places(
        deployed(edited("qwen-1p1d-a2", tmp_path, hosts=small, decode={"dp": 4, "tp": 2}))
    )
    decode = {"instances": 2, "dp": 4, "tp": 2}
    after = written.places(
        deployed(edited("qwen-1p1d-a2", tmp_path, hosts=[*small, HOSTS[3]], decode=decode))
    )
    assert after == before | {"decode-1": (HOSTS[3], tuple(range(8)), (7200, 7201, 7202, 7203))}


@pytest.mark.parametrize(("name", "more"), [("cpu-2p2d", "127.0.0.2"), ("qwen-1p1d-a2", "192.0.2.2")])
def test_growing_prefill_changes_no_script(tmp_path, name, more):
    topology = load(READY / f"{name}.yaml").topology
    _deploy(edited(name, tmp_path))
    grown = edited(name, tmp_path, hosts=[topology.hosts[0].address, more], prefill={"instances": 3})
    statuses = _column(_deploy(grown), "status")
    added = [f"prefill-{number}" for number in range(topology.prefill.instances, 3)]
    assert statuses == dict.fromkeys(statuses, "unchanged") | dict.fromkeys(added, "new")
    assert _places(load(grown)) == written.places(tmp_path / name), "doctor would check other places"


def test_it_says_what_changed_moved_and_was_removed(tmp_path):
    before = _fleet(tmp_path, {"instances": 2}, {}, proxy={"replicas": 2}).rename(tmp_path / "before.yaml")
    after = _fleet(tmp_path, {"tp": 2}, {}, proxy={"hosts": HOSTS[0]})
    _deploy(before)
    report = _deploy(after, "--output", tmp_path / "before")
    assert _column(report, "status") == {"proxy": "unchanged", "prefill-0": "changed", "decode-0": "changed"}
    assert _column(report, "devices") == {"proxy": [], "prefill-0": [0, 1], "decode-0": [2]}
    old = {"host": HOSTS[0], "devices": [0], "ports": [7100]}
    assert _column(report, "moved_from") == {"proxy": None, "prefill-0": old, "decode-0": None}
    assert report["removed"] == ["prefill-1.sh", "proxy-1.sh"]

    deploy.show(report, console := Console(record=True))
    printed = console.export_text()
    assert f"prefill-0.sh has moved from {HOSTS[0]} (devices 0, HTTP 7100)" in printed
    assert "Stop the removed scripts first" in printed
    assert "Restart the changed scripts" in printed


def test_what_fits_only_if_others_move_is_refused_until_asked_for(tmp_path):
    decode = {"instances": 2, "tp": 3}
    before = written.files(folder := deployed(_fleet(tmp_path, {"tp": 4}, decode)))
    with pytest.raises(ConfigError, match=r"add hosts or lower the sizes$"):
        _deploy(_fleet(tmp_path, {"instances": 2, "tp": 8}, decode))
    with pytest.raises(ConfigError, match=r"or use --repack, which moves prefill-0\.sh, decode-0\.sh"):
        _deploy(path := _fleet(tmp_path, {"tp": 8}, decode))
    assert written.files(folder) == before
    _deploy(path, "--repack")
    assert written.places(folder) == _places(load(path, {}))


STORED = {
    "packed": {"prefill": {"instances": 3, "tp": 2}, "decode": {"instances": 2, "dp": 3}},
    "split": {"prefill": {"tp": 4, "pp": 2}, "decode": {"instances": 2, "dp": 4, "tp": 4}},
    "own-hosts": {"prefill": {"instances": 2, "hosts": HOSTS[2:4]}, "decode": {"dp": 2, "tp": 8}},
    "moved-ports": {"prefill": {}, "decode": {}, "first_port": 9000, "proxy": {"host": HOSTS[9], "port": 80}},
}
_RUN_ALL = "import sys, ascend_kv.cli as cli; [cli.main(['deploy', path, '--json']) for path in sys.argv[1:]]"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_topologies_and_folders_keep_their_places(tmp_path, release):
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=READY.parent, text=True)

    env = os.environ | {"PYTHONPATH": str(folder_of(release))}
    for name in git("ls-tree", "--name-only", f"{release}:deploy").split():
        if name.endswith(".yaml"):
            (tmp_path / name).write_text(git("show", f"{release}:deploy/{name}"))
    (scratch := tmp_path / "scratch").mkdir()
    for name, fields in STORED.items():
        _fleet(scratch, **fields, hosts=6, connector={}).rename(tmp_path / f"{name}.yaml")
    paths = sorted(tmp_path.glob("*.yaml"))
    printed = subprocess.check_output(
        [sys.executable, "-c", _RUN_ALL, *paths], env=env, cwd=tmp_path, text=True
    )

    for path in paths:
        theirs, end = json.JSONDecoder().raw_decode(printed)
        printed = printed[end:].lstrip()
        assert "removed" not in theirs, "today's code ran in place of the release's"
        assert written.places(written.default_folder(path)) == _places(load(path, {}))
        ours = _deploy(path)
        assert (ours["url"], ours["files"]) == (theirs["url"], theirs["files"])
        for key in theirs["scripts"][0]:
            assert _column(ours, key) == _column(theirs, key)
        assert _column(ours, "status")["proxy"] == "unchanged"
