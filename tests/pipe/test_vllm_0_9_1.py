"""The V0 adapters with the real classes of vLLM 0.9.1 and vllm-ascend 0.9.1, in their own environment."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
WITHOUT_DEPENDENCIES = ["vllm==0.9.1", "vllm-ascend==0.9.1"]
NEEDED_TO_IMPORT = (
    "transformers==4.52.4 aiohttp blake3 cachetools cloudpickle fastapi openai "
    "partial-json-parser pillow py-cpuinfo"
)


@pytest.fixture(scope="session")
def python():
    """An interpreter with vLLM 0.9.1. It borrows torch and ascend_kv from the tests' own environment."""
    home = ROOT / ".venv-vllm-0.9.1"
    interpreter, finished = home / "bin" / "python", home / "finished"
    if not finished.exists():
        venv.create(home, clear=True, with_pip=True)
        install = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, "--no-deps", "--only-binary=:all:", *WITHOUT_DEPENDENCIES], check=True)
        subprocess.run([*install, *NEEDED_TO_IMPORT.split()], check=True)
        (packages,) = home.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(
            f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        )
        finished.touch()
    return interpreter


@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="vllm-ascend 0.9.1 has no build for this Python")
@pytest.mark.parametrize("check", ["base_classes", "simple_buffer_on_the_pool", "connector_by_config"])
def test_with_real_classes(python, check):
    finished = subprocess.run(
        [python, "-m", "tests.pipe.inside_vllm_0_9_1", check], cwd=ROOT, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
