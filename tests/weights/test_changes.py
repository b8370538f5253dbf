"""Weights are what was published, or the pull fails, however they were changed afterwards."""

import os
import signal
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_kv import WeightPublisher, emulator
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.core.pull import Pull
from ascend_kv.errors import ConfigError, LayoutError, LeaseError
from ascend_kv.transports.host.transport import HostLink
from ascend_kv.weights import folder, reader
from tests.support import Hosted, eventually

from .trainers import BUCKET_BYTES, Trainer, Worker, awkward_weights, described

_WORDS = BUCKET_BYTES  # four buckets of float32


def _pull(publisher):
    return dict(reader.pull(Settings(), Address.parse(publisher.address), "1"))


def _fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


_UNCOUNTED_WRITES = [
    _fused_step,
    lambda weight: weight.data[-1:].add_(1),
    lambda weight: weight.detach().numpy().__setitem__(0, 5),
    lambda weight: weight.data.copy_(weight.data.flip(0)),
]


def _write_after_publishing(_, transport, on_npu):
    if on_npu:
        emulator.install()
    with WeightPublisher(transport=transport, bucket_bytes=BUCKET_BYTES) as publisher:
        for write in _UNCOUNTED_WRITES:
            weight = torch.nn.Parameter(torch.rand(_WORDS))
            publisher.publish(1, {"first": torch.ones(3), "weight": weight})
            assert torch.equal(_pull(publisher)["weight"], weight)
            write(weight)
            with pytest.raises(LeaseError, match="weight has changed since version '1'"):
                _pull(publisher)


@pytest.mark.parametrize(("transport", "on_npu"), [("auto", False), ("tcp", True), ("datadist", True)])
def test_a_write_that_torch_does_not_count_fails_the_pull(spawn, transport, on_npu):
    spawn(Hosted).run(_write_after_publishing, transport, on_npu)


def _from_one_buffer(part_of):
    buffer = torch.zeros(12)
    for number in range(3):
        yield str(number), part_of(buffer, number).fill_(number)


@pytest.mark.parametrize(
    ("part_of", "error"),
    [
        (lambda buffer, _: buffer, LayoutError),
        (lambda buffer, number: buffer[: 4 + number], LayoutError),
        (lambda buffer, number: buffer[number:], LeaseError),
    ],
)
def test_an_iterator_that_overwrites_what_it_gave_is_refused(part_of, error):
    with WeightPublisher() as publisher, pytest.raises(error, match="0 "):  # noqa: PT012
        publisher.publish(1, _from_one_buffer(part_of))
        _pull(publisher)


def test_weights_may_share_a_buffer_or_be_tied():
    with WeightPublisher() as publisher:
        publisher.publish(1, _from_one_buffer(lambda buffer, number: buffer.chunk(3)[number]))
        assert [tensor.unique().item() for tensor in _pull(publisher).values()] == [0, 1, 2]
        publisher.publish(1, dict.fromkeys(("embedding", "head"), torch.ones(4)))
        assert [tensor.sum() for tensor in _pull(publisher).values()] == [4, 4]


@pytest.mark.parametrize("bucket_bytes", [4099, (9 << 20) + 1])
def test_buckets_and_tensors_of_any_size_pass_their_checksums(bucket_bytes):
    sizes = 0, 2 * bucket_bytes + 1, 0, bucket_bytes, 1, bucket_bytes // 2 + 3
    weights = {str(index): torch.randint(99, (size,), dtype=torch.int8) for index, size in enumerate(sizes)}
    with WeightPublisher(bucket_bytes=bucket_bytes) as publisher:
        publisher.publish(1, weights)
        pulled = _pull(publisher)
    assert all(torch.equal(pulled[name], weight) for name, weight in weights.items())


def _freed_after_use():
    for number in range(3):
        gathered = torch.full((10 << 20,), number, dtype=torch.int32)
        yield str(number), gathered
        gathered.untyped_storage().resize_(0)


def _publish_and_free(_):
    with WeightPublisher() as publisher:
        publisher.publish(1, _freed_after_use())
        assert [tensor.aminmax() for tensor in _pull(publisher).values()] == [(0, 0), (1, 1), (2, 2)]


def test_weights_arrive_though_their_storage_was_freed(spawn):
    spawn(Hosted).run(_publish_and_free)


def _overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"else")


_FILE_CHANGES = [_overwrite, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 8192)]


def _change_a_published_file(_, path):
    with WeightPublisher(bucket_bytes=BUCKET_BYTES) as publisher:
        for change in _FILE_CHANGES:
            for open_it in (load_file, lambda path: path.parent):
                save_file({"weight": torch.rand(_WORDS)}, path)
                publisher.publish(1, open_it(path))
                change(path)
                with pytest.raises(LeaseError, match="weight has changed"):
                    _pull(publisher)
        save_file({"weight": torch.rand(_WORDS)}, path)
        mapped = load_file(path)
        os.truncate(path, 0)
        with pytest.raises(LayoutError, match="truncated"):
            publisher.publish(1, mapped)


def test_a_file_that_changes_after_it_was_published_fails_the_pull(spawn, tmp_path):
    spawn(Hosted).run(_change_a_published_file, tmp_path / "model.safetensors")


def _change_a_folder_in_mid_load(_, path):
    for change in _FILE_CHANGES:
        save_file({"a": torch.ones(_WORDS), "b": torch.ones(_WORDS)}, path)
        tensors = folder.tensors_in(path.parent)
        _, first = next(tensors)
        change(path)
        assert (first == 1).all()
        with pytest.raises(ConfigError, match="changed while"):
            list(tensors)


def test_a_folder_that_changes_while_a_worker_loads_it_fails_the_load(spawn, tmp_path):
    spawn(Hosted).run(_change_a_folder_in_mid_load, tmp_path / "model.safetensors")


def _freeze_with_two_buckets(_):
    both, read = threading.Barrier(2, lambda: os.kill(os.getpid(), signal.SIGSTOP)), HostLink.read

    def freeze_and_read(*args):
        both.wait(60)
        HostLink.read = read
        read(*args)

    HostLink.read = freeze_and_read
    Pull.prepare = lambda *_: []  # so that each read goes through Python


def test_frozen_workers_delay_nobody_and_finish_when_they_thaw(spawn):
    """They would otherwise keep every bucket for ten minutes."""
    trainer, workers = spawn(Trainer, lease_s=600, timeout_s=600), [spawn(Worker) for _ in range(4)]
    address, expected = trainer.publish(1), described(awkward_weights(1).items())
    for worker in workers:
        worker.run(_freeze_with_two_buckets)
        worker.begin("pull", address, 1)
        assert eventually(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED, 30)  # noqa: B023
    assert spawn(Worker).pull(address, 1) == expected
    for worker in workers:
        os.kill(worker.pid, signal.SIGCONT)
        assert worker.finish() == expected
