"""The package as users get it, and its native code on the other architecture."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The last commit, with an sdist and the wheel built from it."""
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run([sys.executable, "-m", "build"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_bench_runs_when_installed_outside_the_checkout(clone, tmp_path, source):
    venv.create(tmp_path, with_pip=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    target = f"git+{clone.as_uri()}" if source == "git" else next((clone / "dist").glob(source))
    subprocess.run([tmp_path / "bin/pip", "install", "--no-deps", target], check=True)
    # A plain path lends the dependencies, but not the hook that finds the checkout.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    report = subprocess.check_output([tmp_path / "bin/ascend-kv", "bench", "W5", "--json"], cwd=tmp_path)
    assert len(json.loads(report)["results"]) == 3
    assert (packages / "ascend_kv/py.typed").exists()
    (extension,) = packages.glob("ascend_kv/memory/_native*.so")
    assert "torch" not in subprocess.check_output(["ldd", extension], text=True)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu")
def test_the_native_code_compiles_for_aarch64(tmp_path):
    sources = [path for path in (ROOT / "csrc").glob("*.cpp") if path.name != "module.cpp"]
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["aarch64-linux-gnu-g++", *flags, *sources, "-o", tmp_path / "native.so"], check=True)
    assert "stnp" in subprocess.check_output(
        ["aarch64-linux-gnu-objdump", "-d", tmp_path / "native.so"], text=True
    )
