"""Small dense caches whose every element says where in the model it belongs.

They test the arithmetic of resharding at sizes that no engine here can have, such as 16 ranks. They are built
and read with plain torch views, and share no code with the connector. tests/ascend/ has the real layouts.
"""

import math
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st

from ascend_kv.sharding.spec import Attention, EngineSpec, Group, Identity, State

BLOCKS = 28
KERNEL_TOKENS = 4
_ALIGNMENT = 2 << 20
_BF16, _INT8, _FP32 = torch.bfloat16, torch.int8, torch.float32

CHANNELS = {"gqa": (8, 4), "window": (8, 8), "mamba2": (4, 4), "mla": (64, 16)}
"""Of each tensor of an attention layer."""
LAYOUTS = list(CHANNELS)
_WINDOW = 8


class Side(NamedTuple):
    ranks: int
    stages: int
    block_size: int
    decodes: bool


@dataclass(frozen=True)
class Scenario:
    layout: str
    p: Side
    d: Side
    heads: int = 1
    tokens: int = 21
    cached_blocks: int = 0
    state_groups: int = 1
    channels_first: bool = False
    layers: int = 3

    def groups(self, side: Side) -> tuple[Group, ...]:
        second = {"window": "window", "mamba2": "state"}.get(self.layout)
        return tuple(Group(kind, side.block_size) for kind in ("all", second) if kind)

    def tables(self, side: Side) -> list[list[int]]:
        """Shuffled ids, with nulls where vLLM drops blocks and where D has them cached."""
        ids = iter(random.Random(repr(side)).sample(range(1, BLOCKS), BLOCKS - 1))
        count = math.ceil(self.tokens / side.block_size)
        cached = min(self.cached_blocks, count - 1) if side.decodes else 0
        dropped = {"all": 0, "window": (self.tokens - _WINDOW + 1) // side.block_size, "state": count - 1}
        return [
            [0 if place < max(cached, dropped[group.kind]) else next(ids) for place in range(count)]
            for group in self.groups(side)
        ]


@st.composite
def scenarios(draw: Any, layout: str) -> Scenario:
    ranks = draw(st.integers(1, 16)), draw(st.integers(1, 16))
    sizes = [draw(st.sampled_from([4, 8, 12])) for _ in ranks]
    if layout == "window" and sizes[0] % sizes[1]:
        sizes[1] = sizes[0]
    common = math.lcm(*ranks)
    fitting = [n for n in {*range(1, 17), common, 2 * common} if all(n % r == 0 or r % n == 0 for r in ranks)]
    return Scenario(
        layout,
        Side(ranks[0], draw(st.integers(1, 3)), sizes[0], decodes=False),
        Side(ranks[1], 1, sizes[1], decodes=True),
        heads=1 if layout == "mla" else draw(st.sampled_from(sorted(fitting))),
        tokens=draw(st.integers(1, 48)),
        cached_blocks=draw(st.integers(0, 3)),
        state_groups=draw(st.sampled_from([1, common])) if layout == "mamba2" else common,
        channels_first=draw(st.booleans()),
    )


class _Slot(NamedTuple):
    """Where some elements lie, and what they should be."""

    view: torch.Tensor
    stamps: torch.Tensor


class Rank:
    """One worker's caches. P's are stamped; D's start as junk."""

    def __init__(self, scenario: Scenario, side: Side, rank: int) -> None:
        self._scenario, self._side, self._rank = scenario, side, rank % side.ranks
        self._tables = scenario.tables(side)
        self._buffers: list[torch.Tensor] = []
        self._slots: list[_Slot] = []
        self._own_blocks: list[torch.Tensor] = []
        self._layers: dict[str, Attention | State] = {}
        self.kv_caches: dict[str, Any] = {}
        for layer in range(scenario.layers):
            if layer * side.stages // scenario.layers == rank // side.ranks:
                self._add_layer(layer)
        self.engine = EngineSpec(Identity(), scenario.groups(side), self._layers, side.ranks, side.stages)
        if not side.decodes:
            for view, stamps in self._slots:
                view.copy_(stamps.view(view.shape))
        self._before = [buffer.clone() for buffer in self._buffers]

    def check(self) -> None:
        """Exactly this rank's share has arrived, and no other block was touched. It spoils the caches."""
        assert self._slots
        for view, stamps in self._slots:
            assert torch.equal(view.flatten(), stamps.flatten())

        def without_own_blocks() -> list[torch.Tensor]:
            for block in self._own_blocks:
                block.zero_()
            return [buffer.clone() for buffer in self._buffers]

        after = without_own_blocks()
        for buffer, before in zip(self._buffers, self._before, strict=True):
            buffer.copy_(before)
        assert all(map(torch.equal, after, without_own_blocks()))

    def _add_layer(self, layer: int) -> None:
        layout = self._scenario.layout
        # The last layer plays the draft model's.
        name = "draft.layers.0" if layer == self._scenario.layers - 1 else f"model.layers.{layer}"
        self._add_attention(f"{name}.attn", group=int(layout == "window" and layer != 1))
        if layout == "gqa":
            self.kv_caches[f"{name}.sharing"] = self.kv_caches[f"{name}.attn"]
        if layout == "mamba2" and layer != 1:  # so that some pipeline stage lacks the second group
            self._add_state(f"{name}.mixer")

    def _add_attention(self, name: str, group: int) -> None:
        layout, heads = self._scenario.layout, self._my_share(self._scenario.heads)
        rows = self._side.block_size
        page = KERNEL_TOKENS if layout == "mamba2" else rows
        self._layers[name] = Attention(group, len(heads), rows, latent=layout == "mla")
        self.kv_caches[name] = []
        for index, channels in enumerate(CHANNELS[layout]):
            view = self._allocate(_BF16, BLOCKS * rows // page, page, len(heads), channels)
            stamps = _stamps(f"{name} {index}", (64, self._scenario.heads, channels), _BF16)
            self.kv_caches[name].append(view)
            self._place_tokens(view.unflatten(0, (BLOCKS, -1)), stamps[:, heads], group)

    def _place_tokens(self, blocks: torch.Tensor, stamps: torch.Tensor, group: int) -> None:
        """`blocks` is [block, page, token, ...]."""
        rows, page, filled = self._side.block_size, blocks.shape[2], self._scenario.tokens
        for place, block in self._held(group):
            self._own_blocks.append(blocks[block])
            for start in range(place * rows, min((place + 1) * rows, filled), page):
                count = min(page, filled - start)
                view = blocks[block, start % rows // page, :count]
                self._slots.append(_Slot(view, stamps[start : start + count]))

    def _add_state(self, name: str) -> None:
        scenario = self._scenario
        heads = math.lcm(scenario.p.ranks, scenario.d.ranks)
        value_width, key_width = 3, 2
        projections = (heads, value_width), *[(scenario.state_groups, key_width)] * 2
        conv = torch.cat(
            [
                _stamps(f"{name} {index}", (3, count, width), _BF16)[:, self._my_share(count)].flatten(1)
                for index, (count, width) in enumerate(projections)
            ],
            dim=1,
        )
        conv = conv.T.contiguous() if scenario.channels_first else conv
        ssm = _stamps(name, (heads, value_width, key_width), _FP32)[self._my_share(heads)]
        views = [self._allocate(state.dtype, BLOCKS, *state.shape) for state in (conv, ssm)]
        self.kv_caches[name] = views
        shapes = tuple(conv.shape), tuple(ssm.shape)
        self._layers[name] = State(1, "MAMBA2", shapes, ("bfloat16", "float32"), scenario.channels_first)
        for _, block in self._held(1):
            self._own_blocks += [view[block] for view in views]
            self._slots += [_Slot(views[0][block], conv), _Slot(views[1][block], ssm)]

    def _held(self, group: int) -> Iterator[tuple[int, int]]:
        return ((place, block) for place, block in enumerate(self._tables[group]) if block)

    def _my_share(self, heads: int) -> list[int]:
        first = self._rank * heads // self._side.ranks
        return list(range(first, first + max(heads // self._side.ranks, 1)))

    def _allocate(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.empty(size + _ALIGNMENT, dtype=_INT8)
        self._buffers.append(
            buffer[-buffer.data_ptr() % _ALIGNMENT :][:size].fill_(-2 if self._side.decodes else -3)
        )
        return self._buffers[-1].view(dtype).view(shape)


def _stamps(label: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Too narrow to count the elements, so they are drawn at random, the same in every process."""
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return torch.randint(-127, 128, shape, generator=generator).to(dtype)
