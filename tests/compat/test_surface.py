"""The public names, as Python, `help` and a type checker show them."""

import pkgutil
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

import ascend_kv

PUBLIC = {
    "Node",
    "Lease",
    "empty",
    "release",
    "pull_weights",
    "AscendPipe",
    "SimplePipe",
    "AscendLookupBuffer",
    "WeightPublisher",
    "KVError",
}


def test_dir_and_help_show_the_public_names():
    assert set(dir(ascend_kv)) - {"AscendKVConnector"} == PUBLIC | {"emulator", "errors", "__version__"}
    page = pydoc.plain(pydoc.render_doc(ascend_kv))
    assert [name for name in PUBLIC if f"class {name}" not in page and f"    {name}" not in page] == []
    assert ascend_kv.__version__ in page


def test_the_released_path_of_lease_still_works():
    with ascend_kv.Node() as node:
        assert type(node.offer([])) is pkgutil.resolve_name("ascend_kv.core.book:Lease") is ascend_kv.Lease


@pytest.mark.slow
def test_a_type_checker_knows_each_name_and_no_other(tmp_path):
    program = f"from ascend_kv import {', '.join(PUBLIC)}, AscendKVConnector, __version__, Nod"
    (tmp_path / "program.py").write_text(program)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "program.py"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert 'no attribute "Nod"' in checked.stdout
    assert "Found 1 error" in checked.stdout
