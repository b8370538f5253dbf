"""Builds the native data path. Everything else is declared in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").glob(pattern))


ParallelCompile("MAX_JOBS").install()

setup(
    ext_modules=[
        Pybind11Extension(
            "ascend_kv.memory._native",
            sources("*.cpp"),
            depends=sources("*.h"),
            cxx_std=17,
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread"],
        )
    ]
)
