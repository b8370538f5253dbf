"""Publishing and pulling between processes, with no vLLM."""

import json

import pytest
import torch
from safetensors.torch import save_file

from ascend_kv import KVError, WeightPublisher
from ascend_kv.errors import ConfigError, LayoutError, LeaseError
from tests.cli.test_cli import cli
from tests.support import free_port, frozen

from .trainers import Trainer, Worker, awkward_weights, described


@pytest.mark.parametrize("transport", ["local", "tcp", "datadist"])
def test_each_version_arrives_whole_and_in_order(spawn, transport):
    trainer, worker = spawn(Trainer, transport=transport), spawn(Worker, transport)
    for version in (1, 2):
        assert worker.pull(trainer.publish(version), version) == described(awkward_weights(version).items())


def test_workers_come_and_go_and_a_stalled_one_holds_nobody_up(spawn):
    trainer, (stalled, killed, late) = spawn(Trainer), (spawn(Worker) for _ in range(3))
    address, expected = trainer.publish(1), described(awkward_weights(1).items())
    for worker in (stalled, killed):
        worker.start(address, 1)
    killed.kill()
    with frozen(stalled):
        assert late.pull(address, 1) == expected
    assert stalled.rest() == expected


@pytest.mark.parametrize(
    ("upset", "cause"),
    [
        (lambda trainer: trainer.take_a_step(), "layer 19 has changed since version '1'"),
        (lambda trainer: trainer.publish(1), "withdrawn or replaced"),
        (lambda trainer: trainer.kill(), "peer at"),
    ],
    ids=["a step", "published again", "killed"],
)
def test_a_pull_never_ends_with_a_mix_of_versions(spawn, upset, cause):
    trainer, worker = spawn(Trainer), spawn(Worker)
    worker.start(trainer.publish(1), 1)
    upset(trainer)
    with pytest.raises(KVError, match=cause):
        worker.rest()


def test_another_version_is_named(spawn):
    with pytest.raises(LeaseError, match=r"version '2' is not published: .* has version '1'"):
        spawn(Worker).pull(spawn(Trainer).publish(1), 2)


def test_a_folder_is_published_only_when_it_is_whole(spawn, tmp_path):
    trainer, weights = spawn(Trainer), {"a": torch.randn(9), "b": torch.randn(70_000)}
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"a": weights["a"]}, tmp_path / "a.safetensors")
    with pytest.raises(ConfigError, match=r"cannot read .*b\.safetensors"):
        trainer.publish(1, tmp_path)
    save_file({"b": weights["b"]}, tmp_path / "b.safetensors")
    assert spawn(Worker).pull(trainer.publish(1, tmp_path), 1) == described(weights.items())


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({}, "no weights"),
        ([("a", torch.ones(1))] * 2, "a name of its own"),
        ({"a": [1.0]}, "a is a list"),
        ({"a": torch.ones(1, device="meta")}, "a is on meta"),
    ],
)
def test_what_cannot_be_published_is_named(weights, cause):
    with WeightPublisher() as publisher, pytest.raises(LayoutError, match=cause):
        publisher.publish(1, weights)


def test_the_command_names_an_engine_that_is_down(tmp_path):
    url = f"127.0.0.1:{free_port()}"
    report = cli("weights", "push", url, "--version", 1, "--shared-folder", tmp_path, "--json", status=1)
    (engine,) = report["engines"]
    assert (engine["url"], engine["paused"]) == (f"http://{url}", False)
    assert "/init_weight_transfer_engine failed" in engine["error"]
