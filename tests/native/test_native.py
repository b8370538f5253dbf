"""Builds csrc/ and the C++ tests beside this file, without Python, and runs them."""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SOURCES = [path for path in (*HERE.glob("*.cpp"), *CSRC.glob("*.cpp")) if not path.match("module*")]

pytestmark = pytest.mark.timeout(900)


def _build(folder, compiler, *flags, sources=SOURCES):
    command = [compiler, "-std=c++17", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}", *flags]

    def compile_one(source):
        subprocess.run([*command, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, sources))
    subprocess.run([*command, *folder.glob("*.o"), "-o", folder / "tests"], check=True)
    return folder / "tests"


def _require_all_to_pass(*command):
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stdout + finished.stderr
    defined = [name for source in SOURCES for name in re.findall(r"^TEST\((\w+)", source.read_text(), re.M)]
    assert finished.stdout.splitlines() == [f"passed {name}" for name in sorted(defined)]


def test_as_built(tmp_path):
    _require_all_to_pass(_build(tmp_path, "g++", "-D_GLIBCXX_ASSERTIONS"))


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(tmp_path, sanitizers):
    flags = ["-O1", "-g1", "-D_GLIBCXX_ASSERTIONS", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    # Older sanitizers cannot place their shadow memory under a newer kernel's address randomisation.
    _require_all_to_pass("setarch", platform.machine(), "-R", _build(tmp_path, "g++", *flags))


@pytest.mark.slow
def test_on_aarch64(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs the Debian packages g++-aarch64-linux-gnu and qemu-user")
    program = _build(tmp_path, "aarch64-linux-gnu-g++", "-O2")
    _require_all_to_pass("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "check", "without"),
    [
        ("responder.cpp", "grant.leases->release(", "if (false) grant.leases->release("),
        (
            "link.cpp",
            "  transfer.has_read = true;\n  with_",
            "  transfer.has_read = true;\n  if (given) with_",
        ),
        ("link.cpp", "if (receipt != transfer.receipt)", "if (false)"),
    ],
    ids=["release", "confirmation", "receipt"],
)
def test_they_fail_without_the_check_after_the_read(tmp_path, file, check, without):
    source = (CSRC / file).read_text()
    assert source.count(check) == 1
    (tmp_path / file).write_text(source.replace(check, without))
    sources = [tmp_path / file if path == CSRC / file else path for path in SOURCES]
    finished = subprocess.run([_build(tmp_path, "g++", sources=sources)], capture_output=True, text=True)
    assert "pulls.cpp" in finished.stderr
