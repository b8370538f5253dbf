"""Runs HCCL's process groups on gloo."""

import functools

import torch
from torch import distributed


def install() -> None:
    is_available = distributed.is_backend_available
    distributed.is_backend_available = lambda backend: backend == "hccl" or is_available(backend)
    distributed.is_hccl_available = lambda: True
    distributed.init_process_group = _on_gloo(distributed.init_process_group)
    distributed.new_group = _on_gloo(distributed.new_group)
    backend_for = distributed.ProcessGroup._get_backend
    distributed.ProcessGroup._get_backend = lambda group, device: backend_for(group, torch.device("cpu"))
    distributed.ProcessGroupGloo.get_hccl_comm_name = lambda group, rank: "gloo"


def _on_gloo(make_group):
    @functools.wraps(make_group)
    def make(*args, backend=None, pg_options=None, device_id=None, **kwargs):
        return make_group(*args, backend="gloo" if "hccl" in str(backend) else backend, **kwargs)

    return make
