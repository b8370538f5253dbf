"""Plans, and both ways of carrying them out, against torch's own indexing."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_kv import empty, emulator
from ascend_kv.errors import BlockError, LayoutError
from ascend_kv.memory import _native, device_copy
from ascend_kv.memory.plan import Copy, as_blocks, chunks
from ascend_kv.memory.tensors import Memory

BLOCKS = 6


def copy(plan, source, destination, threads):
    _native.copy(plan, source.regions, destination.regions, threads)


def copy_on_device(plan, source, destination, threads):
    buffer = torch.empty(sum(each.size for each in plan), dtype=torch.int8)
    with torch.npu.stream(torch.npu.Stream()):
        device_copy.gather(plan, source, buffer)
        device_copy.scatter(plan, buffer, destination)


def _cache(shape, order, padding):
    """Random blocks whose axes lie in `order`, with unused elements after each."""
    size = int(np.prod(shape))
    rows = torch.randint(-(2**15), 2**15, (BLOCKS, size + padding), dtype=torch.int16)
    dense = rows[:, :size].unflatten(1, [shape[axis] for axis in order])
    return rows, dense.permute(0, *(order.index(axis) + 1 for axis in range(len(shape))))


def test_a_slice_moves_exactly_its_elements_however_it_is_chunked():
    check_a_slice(copy)


def _check_on_the_emulator():
    emulator.install()
    check_a_slice(copy_on_device)


def test_so_it_does_by_the_devices_operators(spawn):
    spawn(_check_on_the_emulator)


@settings(max_examples=300, deadline=None)
@given(data=st.data())
def check_a_slice(carry_out, data):
    sizes = st.integers(1, 5)
    shape = data.draw(st.tuples(sizes, sizes, st.sampled_from([1, 3, 160])))
    order, axis = data.draw(st.permutations(range(3))), data.draw(st.integers(0, 2))
    other_shape = (*shape[:axis], data.draw(sizes), *shape[axis + 1 :])
    count = data.draw(st.integers(1, min(shape[axis], other_shape[axis])))
    src_start, dst_start = (data.draw(st.integers(0, s[axis] - count)) for s in (shape, other_shape))
    dst = data.draw(st.lists(st.integers(0, BLOCKS - 1), unique=True))
    src = data.draw(st.lists(st.integers(0, BLOCKS - 1), min_size=len(dst), max_size=len(dst)))
    _, source = _cache(shape, order, data.draw(st.integers(0, 3)))
    rows, destination = _cache(other_shape, order, data.draw(st.integers(0, 3)))
    before = rows.clone()
    destination.narrow(axis + 1, dst_start, count)[dst] = source.narrow(axis + 1, src_start, count)[src]
    expected = rows.clone()
    rows.copy_(before)

    limit = data.draw(st.integers(16, 20000))
    theirs, ours = Memory([source], None), Memory([destination], None)
    # All that lies inside `axis` is one piece, and all that lies outside it repeats.
    step = math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) * source.itemsize
    repeat = math.prod(shape[outer] for outer in order[: order.index(axis)])
    pieces = (
        count * step,
        src_start * step,
        dst_start * step,
        repeat,
        shape[axis] * step,
        other_shape[axis] * step,
    )
    plan = [Copy(0, 0, as_blocks(src), as_blocks(dst), *pieces)]
    for chunk in chunks(plan, limit):
        assert 0 < sum(each.size for each in chunk) <= limit
        carry_out(chunk, theirs, ours, threads=1)
    assert torch.equal(rows, expected)


@pytest.mark.parametrize("lead", [0, 1, 63])
def test_streaming_copies_are_exact_at_any_alignment(lead):
    source = torch.randint(-128, 128, (40, 200_003), dtype=torch.int8)
    destination = torch.zeros(40, 200_100, dtype=torch.int8)
    blocks = np.random.permutation(40)
    whole = Copy(0, 0, blocks, np.arange(40), 200_003, dst_offset=lead)
    copy([whole], Memory([source], None), Memory([destination], None), threads=3)
    assert torch.equal(destination, torch.nn.functional.pad(source[blocks], (lead, 97 - lead)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"src_region": 1}, "does not exist"),
        ({"dst_blocks": as_blocks([4])}, "block 4 is out of range"),
        ({"src_blocks": as_blocks([-1])}, "block -1 is out of range"),
        ({"src_offset": 1}, "reaches byte 9"),
        ({"length": 4, "repeat": 2, "src_stride": 2, "dst_stride": 4}, "overlap"),
        ({"length": 1, "repeat": 2**63, "src_stride": 4, "dst_stride": 4}, "overflows"),
        ({"dst_blocks": as_blocks([0, 1])}, "differ in size"),
    ],
)
def test_a_plan_cannot_leave_its_blocks(change, cause):
    both = Memory([torch.zeros(4, 8, dtype=torch.int8)], None)
    with pytest.raises(BlockError, match=cause):
        copy([Copy(0, 0, as_blocks([0]), as_blocks([1]), 8)._replace(**change)], both, both, 1)


@pytest.mark.parametrize(
    ("cache", "cause"),
    [
        (torch.zeros(2, 4, 8).transpose(0, 1), "not contiguous inside a block"),
        (torch.zeros(1, 8).expand(4, 8), "overlap"),
        (torch.zeros(()), "no blocks"),
        (torch.zeros(4, 8, device="meta"), "on meta"),
        (torch.zeros(4, 8).to_sparse(), "sparse"),
        (np.zeros((4, 8)), "ndarray, not a tensor"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(cache, cause):
    with pytest.raises(LayoutError, match=cause):
        Memory.of_caches([cache])


@pytest.mark.parametrize("shape", [(), (0, 3), 5, (2, 3), torch.Size([7, 1])])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.bool])
def test_empty_gives_what_torch_would(shape, dtype):
    ours, theirs = empty(shape, dtype), torch.empty(shape, dtype=dtype)
    assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
