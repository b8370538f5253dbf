"""What Ascend adds to Triton's language, on the blocks of Triton's interpreter."""

import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def block(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def get_element(x, index):
    element = x.handle.data[tuple(map(_integer, index))]
    return tl.tensor(TensorHandle(element.reshape(1), x.dtype), x.dtype)


def extract_slice(x, offsets, sizes, strides):
    return block(x.handle.data[_slices(offsets, sizes, strides)].copy(), x.dtype)


def insert_slice(x, part, offsets, sizes, strides):
    data = x.handle.data.copy()
    data[_slices(offsets, sizes, strides)] = part.handle.data
    return block(data, x.dtype)


def _slices(*arguments):
    axes = zip(*(map(_integer, values) for values in arguments), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in axes)


def _integer(value) -> int:
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else getattr(value, "value", value))
