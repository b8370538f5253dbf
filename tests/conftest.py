import os
from contextlib import ExitStack
from functools import partial
from multiprocessing import forkserver

import pytest

from ascend_kv.base.settings import TRANSPORTS
from ascend_kv.tools.child import Child

os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # idle OpenMP threads spin, and starve the tests beside them
os.environ["HCCL_RDMA_TIMEOUT"] = "11"  # a NIC then retransmits for 67 ms after a timeout, and not 34 s
os.environ.pop("ASCEND_KV_SECRET", None)
os.environ.pop("ASCEND_KV_SECRET_FILE", None)


@pytest.fixture(scope="session", autouse=True)
def _preloaded_children():
    """Starts the server that children fork from. A thousand of them would each import these again."""
    transports = [path.partition(":")[0] for path in TRANSPORTS.values()]
    forkserver.set_forkserver_preload(
        ["tests.rigs", "ascend_kv.core.node", "ascend_kv.pipe.pipe", *transports]
    )
    forkserver.ensure_running()


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def spawn():
    """Builds `factory(*args, **kwargs)` in a child process that ends with the test."""
    children = []

    def start(factory, /, *args, env=None, **kwargs):
        children.append(stack.enter_context(Child(partial(factory, *args, **kwargs), env=env, timeout_s=120)))
        children[-1].finish()
        return children[-1]

    with ExitStack() as stack:
        yield start
        for child in children:
            child.kill()
