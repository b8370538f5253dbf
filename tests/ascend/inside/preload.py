"""Installs the stand-in NPU, and imports what an engine needs. The nursery does so once for all its forks."""

# ruff: noqa: E402, F401

import gc
import time
from functools import partialmethod

from tests.ascend import npu

npu.install()

import torch
import vllm.entrypoints.llm
from vllm.distributed.device_communicators import shm_broadcast
from vllm.model_executor.models import registry

vllm.plugins.load_general_plugins()

import vllm_ascend.ops
import vllm_ascend.worker.worker

torch.Stream, torch.Event = torch.npu.Stream, torch.npu.Event  # last: the imports use the real classes
registry._run_in_subprocess = lambda inspect: inspect()  # a new interpreter would have no NPU
if waiter := getattr(shm_broadcast, "SpinCondition", None):  # idle workers would spin, and starve busy ones
    waiter.__init__ = partialmethod(waiter.__init__, busy_loop_s=0)
if hasattr(shm_broadcast.MessageQueue, "spin_until_readable"):  # so would those that await a transfer
    shm_broadcast.MessageQueue.spin_until_readable = lambda *_: time.sleep(0.002)
shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 20  # without spinning, a missed wake-up would cost 5 s
gc.freeze()  # vLLM collects often as it starts, which would touch every page of a fork
