"""What a CPU engine imports. The nursery loads it once, so that no fork has to."""

import vllm.v1.worker.cpu_worker  # noqa: F401

from . import engine, models  # noqa: F401
