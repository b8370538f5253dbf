"""The `vllm` command, on the stand-in NPU."""

from . import preload  # noqa: F401

from vllm.entrypoints.cli.main import main  # isort: skip

if __name__ == "__main__":
    main()
