"""The releases of vllm-ascend that the tests run, and their environments.

An environment is a folder of unedited packages. It goes on PYTHONPATH, in front of the current vLLM's
environment, which supplies torch and vLLM's dependencies.

    python -m tests.ascend.releases    # builds them all ahead of time
"""

import os
from pathlib import Path
from typing import NamedTuple

from tests.connector.environments import CURRENT, environment, once, pip, unpack


class Release(NamedTuple):
    vllm_ascend: str
    vllm: str
    has_wheel: bool = True
    packages: tuple[str, ...] = ()  # that it needs in other versions than the current vLLM does


RELEASES = {
    "0.23": Release("0.23.0", "0.23.0"),
    "0.30": Release("0.30.0rc2", "0.30.0", has_wheel=False),
    "0.35": Release("0.35.0rc1", "0.35.0"),
}
PIPE_LINE = "0.9"
PIPE_RELEASE = Release(
    "0.9.1",
    "0.9.1",
    packages=(
        "compressed-tensors==0.10.1",
        "huggingface-hub==0.36.0",
        "msgpack==1.1.2",
        "tokenizers==0.21.4",
        "transformers==4.52.4",
    ),
)
"""It has the V0 engine, and so takes the pipe in place of the connector."""

_SHARED_PACKAGES = (
    "decorator==5.2.1",
    "diskcache==5.6.3",
    "gguf==0.17.1",
    "orjson==3.11.4",
    "pandas==2.3.3",
    "python-dateutil==2.9.0.post0",
    "pytz==2025.2",
    "scipy==1.15.3",
    "setuptools-scm==9.2.2",
    "six==1.17.0",
    "triton==3.6.0",
    "wheel==0.45.1",
)


def python() -> Path:
    return environment(CURRENT).python


def python_path(release: Release) -> list[Path]:
    """The folders that make `python()` run this release."""
    own = once(f"ascend-{release.vllm_ascend}", lambda _, folder: _build(release, folder), release)
    return [own, _shared()]


def _shared() -> Path:
    return once("ascend-shared", lambda _, folder: _install(folder, *_SHARED_PACKAGES), _SHARED_PACKAGES)


def _build(release: Release, folder: Path) -> None:
    unpack(f"vllm=={release.vllm}", folder)
    requirement = f"vllm-ascend=={release.vllm_ascend}"
    if release.has_wheel:
        unpack(requirement, folder)
    else:
        # The published wheels are for Atlas A2 too.
        build = {"SOC_VERSION": "ascend910b1", "COMPILE_CUSTOM_KERNELS": "0", "PYTHONPATH": str(_shared())}
        _install(folder, "--no-build-isolation", requirement, env=os.environ | build)
    if release.packages:
        _install(folder, *release.packages)


def _install(folder: Path, *arguments: str, env: dict[str, str] | None = None) -> None:
    pip(python(), "install", "--no-compile", "--no-deps", "--target", str(folder), *arguments, env=env)


if __name__ == "__main__":
    for each in (*RELEASES.values(), PIPE_RELEASE):
        print(*python_path(each), sep=os.pathsep)
