"""The package as users get it, and its native code on the other architecture."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.ascend import releases
from tests.connector.environments import pip
from tests.docs.pages import ROOT, claim
from tests.support import OWN_NETWORK

MAKE = claim("README", "make run")
PLAIN = claim("install", "pip install .")
BESIDE_VLLM_ASCEND = claim("install", "--constraint")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The last commit, with an sdist and the wheel built from it."""
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run([sys.executable, "-m", "build"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_bench_and_the_examples_run_when_installed_outside_the_checkout(clone, tmp_path, source):
    venv.create(tmp_path, with_pip=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    target = f"git+{clone.as_uri()}" if source == "git" else next((clone / "dist").glob(source))
    subprocess.run([tmp_path / "bin/pip", "install", "--no-deps", target], check=True)
    # A plain path lends the dependencies, but not the hook that finds the checkout.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    report = subprocess.check_output([tmp_path / "bin/ascend-kv", "bench", "W5", "--json"], cwd=tmp_path)
    assert len(json.loads(report)["results"]) == 3
    for example in shutil.copytree(clone / "examples", tmp_path / "examples").iterdir():
        subprocess.run([*OWN_NETWORK, tmp_path / "bin/python", example], cwd=tmp_path, check=True)
    assert (packages / "ascend_kv/py.typed").exists()
    (extension,) = packages.glob("ascend_kv/memory/_native*.so")
    assert "torch" not in subprocess.check_output(["ldd", extension], text=True)


def test_make_run_borrows_torch_and_installs_nothing_else(clone):
    subprocess.run(["make", f"PYTHON={sys.executable}", ".venv-run/installed"], cwd=clone, check=True)
    printed = subprocess.check_output([*OWN_NETWORK, "sh", "-c", MAKE.splitlines()[0]], cwd=clone, text=True)
    assert "W1: 128 of 256 blocks" in printed
    own = metadata.distributions(path=[str(*clone.glob(".venv-run/lib/*/site-packages"))])
    assert {each.name for each in own} - {"pip", "setuptools"} == {"ascend-kv"}


def _pins(release):
    """The packages that a release and its vLLM hold below their newest versions."""
    installed = metadata.distributions(path=[str(releases.python_path(release)[0])])
    required = {each.name.replace("_", "-"): each.requires for each in installed}
    pins = {}
    # vLLM is built for no device in vllm-ascend's image, which takes its torch from vllm-ascend.
    for each in map(Requirement, [*required["vllm"], *required["vllm-ascend"]]):
        if not each.marker and any(clause.operator in ("==", "<", "<=", "~=") for clause in each.specifier):
            pins[each.name.lower().replace("_", "-")] = each.specifier
    return pins


def _newest(name, specifier):
    if exact := [
        clause.version for clause in specifier if clause.operator == "==" and "*" not in clause.version
    ]:
        return exact[0]
    listed = subprocess.check_output([sys.executable, "-m", "pip", "index", "versions", name], text=True)
    return next(specifier.filter(listed.partition("Available versions: ")[2].splitlines()[0].split(", ")))


@pytest.mark.parametrize(
    "release",
    [releases.PIPE_RELEASE, releases.RELEASES["0.23"], releases.RELEASES["0.35"]],
    ids=lambda r: r[0],
)
@pytest.mark.parametrize("script", [PLAIN, BESIDE_VLLM_ASCEND], ids=["plain", "extras"])
def test_no_documented_install_moves_a_pin_of_vllm_ascend(clone, tmp_path, release, script):
    venv.create(tmp_path, with_pip=True)
    pip(tmp_path / "bin/python", "install", "--upgrade", "pip")
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    pins = {name: _newest(name, clauses) for name, clauses in _pins(release).items() if name != "setuptools"}
    assert {"torch", "torch-npu"} <= pins.keys()
    for name, version in pins.items():
        (record := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    dry_run = f"{script.strip()} --dry-run --quiet --report {tmp_path}/report.json"
    subprocess.run(["bash", "-ec", f"PATH={tmp_path}/bin:$PATH\n{dry_run}"], cwd=clone, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    added = {each["metadata"]["name"].lower().replace("_", "-") for each in report["install"]}
    assert "ascend-kv" in added
    assert added & pins.keys() == set()


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu")
def test_the_native_code_compiles_for_aarch64(tmp_path):
    sources = [path for path in (ROOT / "csrc").glob("*.cpp") if path.name != "module.cpp"]
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["aarch64-linux-gnu-g++", *flags, *sources, "-o", tmp_path / "native.so"], check=True)
    assert "stnp" in subprocess.check_output(
        ["aarch64-linux-gnu-objdump", "-d", tmp_path / "native.so"], text=True
    )
