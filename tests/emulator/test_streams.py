"""What the emulator counts and refuses on a side stream."""

import pytest
import torch

from ascend_kv import emulator


def check_counts():
    emulator.install()
    import torch_npu

    cache, rows = torch.zeros(4, 8, dtype=torch.int8), torch.tensor([1, 3])
    cache.index_copy_(0, rows.npu(), cache[:2].clone())
    with torch.npu.stream(torch.npu.Stream()):
        uploaded = rows.pin_memory().to(cache.device, non_blocking=True)
        words, packed = cache.view(torch.int32), torch.empty(2, 2, dtype=torch.int32)
        words.index_copy_(0, uploaded, torch.index_select(words, 0, uploaded, out=packed))
        torch_npu.npu_scatter_nd_update_(cache, uploaded.view(-1, 1), packed.view(torch.int8))
    counters = emulator.counters()
    assert (counters.launches, counters.uploads, counters.blocking_uploads) == (3, 2, 1)


def check_refusals():
    emulator.install()
    cache, rows = torch.zeros(4, 8, dtype=torch.int8), torch.tensor([1, 3])
    for work, cause in [
        (lambda: cache.index_copy_(0, rows, cache[:2].clone()), "AI CPU"),
        (lambda: rows.to(cache.device), "blocking upload"),
        (lambda: rows.npu(non_blocking=True), "blocking upload"),
        (lambda: cache.pin_memory().copy_(cache), "blocking copy"),
    ]:
        with pytest.raises(emulator.ViolationError, match=cause), torch.npu.stream(torch.npu.Stream()):
            work()


@pytest.mark.parametrize("check", [check_counts, check_refusals])
def test_side_streams(spawn, check):
    spawn(check)
