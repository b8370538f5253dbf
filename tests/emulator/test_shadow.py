"""Peers see only what has been synchronised."""

import mmap
import platform
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from ascend_kv import emulator
from ascend_kv.emulator import pages, shadow

from .peers import OK, BlockPeer, fatal


def waits_that_publish():
    return [
        torch.npu.synchronize,
        lambda: torch.npu.Stream().synchronize(),
        lambda: torch.npu.current_stream().record_event().synchronize(),
        lambda: torch.npu.Stream().record_event().query(),
        lambda: ThreadPoolExecutor().submit(torch.npu.Stream().record_event().synchronize).result(),
    ]


def waits_that_do_not(completed):
    return [
        lambda: torch.npu.Stream().wait_event(torch.npu.Stream().record_event()),
        lambda: torch.npu.Stream().wait_stream(torch.npu.current_stream()),
        torch.npu.Event().synchronize,
        torch.npu.Event().query,
        completed.synchronize,
        lambda: torch.npu.synchronize(1),
    ]


def check_which_waits_publish():
    emulator.install()
    memory = torch.zeros(1, dtype=torch.uint8)
    seen = shadow.Device(0).add(memory.data_ptr(), 1).read(0, 1)
    completed = torch.npu.Stream().record_event()
    completed.synchronize()
    for value, publish in enumerate(waits_that_publish(), start=1):
        memory.fill_(value)
        for wait in waits_that_do_not(completed):
            wait()
        assert seen[0] == value - 1
        publish()
        assert seen[0] == value


def test_which_waits_publish(spawn):
    spawn(check_which_waits_publish)


def check_no_write_is_missed(kernel_tracks, sharing):
    emulator.install()
    if not kernel_tracks:
        platform.machine = lambda: "unknown"
    size, choose = 3000 * pages.PAGE, random.Random(0)
    memory = mmap.mmap(-1, size, flags=sharing | mmap.MAP_ANONYMOUS)
    cuts = [5, 100, pages.PAGE + 1, 40 * pages.PAGE - 7, size]  # neighbours that share pages
    device = shadow.Device(0)
    parts = {
        start: device.add(shadow.address_of(memory) + start, stop - start) for start, stop in pairwise(cuts)
    }
    near_cuts = [cut + step for cut in cuts[:-1] for step in (-1, 0)]
    alternate_pages = range(0, size, 2 * pages.PAGE)  # more ranges than one scan returns
    for value, places in enumerate(
        [near_cuts, alternate_pages, choose.sample(range(size), 50), near_cuts], 1
    ):
        for place in places:
            memory[place] = value
        torch.npu.synchronize()
        for start, part in parts.items():
            assert bytes(part.read(0, part.size)) == memory[start : start + part.size]
    memory.close()
    with pytest.raises(emulator.ViolationError, match="keep tensors alive"):
        torch.npu.synchronize()


@pytest.mark.parametrize(
    ("kernel_tracks", "sharing"),
    [(True, mmap.MAP_PRIVATE), (True, mmap.MAP_SHARED), (False, mmap.MAP_PRIVATE)],
)
def test_no_write_is_missed(spawn, kernel_tracks, sharing):
    spawn(check_no_write_is_missed, kernel_tracks, sharing)


class Churner(BlockPeer):
    """A peer that rewrites and synchronises one block many times."""

    def churn(self, block):
        for value in range(2000):
            self.write(block, value % 100)
            self.synchronize()


@pytest.fixture
def pair(spawn):
    owner, reader = spawn(Churner, 1), spawn(BlockPeer, 2)
    owner.register()
    reader.register()
    assert reader.link(1) == OK
    return owner, reader


def test_a_peer_reads_stale_bytes_until_the_owner_synchronises(pair):
    owner, reader = pair
    owner.write(3, 99)
    reader.pull(1, [3], [0])
    owner.synchronize()
    reader.pull(1, [3], [1])
    assert reader.values()[:2] == [3, 99]


def test_pulled_bytes_need_no_synchronisation(pair):
    owner, reader = pair
    reader.pull(1, [3], [0])
    owner.pull(2, [0], [7])
    assert owner.values()[7] == 3


def test_pulling_over_an_unsynchronised_write_is_fatal(pair):
    _, reader = pair
    reader.write(0, 99)
    reader.pull(1, [3], [1])
    with fatal("synchronise before pulling"):
        reader.pull(1, [3], [0])
    reader.run(emulator.configure, check_destinations=False)
    reader.pull(1, [3], [0])
    assert reader.values()[:2] == [3, 3]


def test_refreshes_do_not_disturb_readers_of_neighbouring_blocks(pair):
    owner, reader = pair
    owner.begin("churn", 3)
    for _ in range(50):
        reader.pull(1, [2, 4], [0, 1])
        assert reader.values()[:2] == [2, 4]
    owner.finish()
