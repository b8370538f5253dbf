"""Real vLLM servers take new weights. P starts on the old ones and D on the new, which gives both answers."""

import json
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import torch
import transformers

from ascend_kv import KVError
from tests.cli.test_cli import cli
from tests.connector.environments import CURRENT
from tests.connector.processes import Process
from tests.connector.servers import Server
from tests.connector.trio import LOADED, TO_PREFILL, new_salt, prompt_of
from tests.support import eventually

from .trainers import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

COMPLETE = "/v1/completions"
# With no cache salt, so that KV left in a prefix cache would show.
BODY = {"prompt": prompt_of(100), "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_FLAGS = "--skip-tokenizer-init", "--served-model-name", "policy", "--weight-transfer-config"
_POST = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
print(web.urlopen(request).read().decode())
"""


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    config = transformers.LlamaConfig(vocab_size=1024, initializer_range=0.1, **_SIZES)
    folders = {name: tmp_path_factory.mktemp(name) for name in ("old", "new")}
    for seed, folder in enumerate(folders.values()):
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folders


def _serve(stack, role, model, logs, *flags, **options):
    server = Server(
        {"kv_connector": "AscendKVConnector", "kv_role": role},
        logs / role,
        *(*_FLAGS, '{"backend": "ascend_kv"}', *flags),
        model=str(model),
        VLLM_SERVER_DEV_MODE="1",
        VLLM_PLUGINS="ascend_kv,ascend_kv_areal",
        **options,
    )
    stack.callback(server.process.kill)
    return server


def _tokens(server, **more):
    return server.post(COMPLETE, BODY | more)["choices"][0]["token_ids"]


def _is_paused(server):
    return json.load(server.send("/is_paused").getresponse())["is_paused"]


class Pair(NamedTuple):
    """A running P and D, and the tokens that each set of weights should give."""

    p: Server
    d: Server
    workers: int
    tokens: dict[str, list[int]]  # of an engine that was started on those weights


@pytest.fixture(scope="module", params=[1, 2], ids="TP {}".format)
def pair(request, folders, tmp_path_factory):
    logs, flags = tmp_path_factory.mktemp("engines"), ("--tensor-parallel-size", str(request.param))
    with ExitStack() as stack:
        p = _serve(stack, "kv_producer", folders["old"], logs, *flags)
        d = _serve(stack, "kv_consumer", folders["new"], logs, *flags)
        for server in (p, d):
            server.process.await_ready(server.is_up)
        tokens = {"old": _tokens(p), "new": _tokens(d)}
        assert tokens["old"] != tokens["new"]
        yield Pair(p, d, request.param, tokens)


@pytest.fixture
def push(spawn, folders):
    trainer = spawn(Trainer)

    def push(name, *servers):
        trainer.publish(name, folders[name])
        trainer.push([server.url for server in servers])

    return push


def test_a_push_gives_the_tokens_of_an_engine_started_on_the_weights(pair, push):
    for name in ("new", "old"):
        push(name, pair.p, pair.d)
        assert _tokens(pair.p) == _tokens(pair.d) == pair.tokens[name]


@pytest.mark.parametrize(("option", "name"), [("--folder", "new"), ("--shared-folder", "old")])
def test_the_command_pushes_a_folder(pair, folders, option, name):
    assert f"has version {name}" in cli(
        "weights", "push", pair.p.url, "--version", name, option, folders[name]
    )
    assert _tokens(pair.p) == pair.tokens[name]


def test_areals_routes(pair, folders, spawn):
    trainer = spawn(Trainer)
    init = {"meta_server_addr": trainer.publish(0, folders["old"]), "engine_rank": 3, "comm_backend": "nccl"}
    assert pair.p.post("/areal_awex_init", init)["workers"] == [
        {"engine_rank": 3, "tp_rank": rank, "pp_rank": 0, "dp_rank": 0, "ep_rank": 0}
        for rank in range(pair.workers)
    ]
    for step, name in enumerate(["new", "old"], 1):
        trainer.publish(step, folders[name])
        assert pair.p.post("/areal_awex_update", {"step_id": step, "kwargs": None})["success"]
        assert _tokens(pair.p) == pair.tokens[name]
    refusal = pair.p.post("/areal_awex_update", {"step_id": 9}, status=500)
    assert (refusal["success"], "'9' is not published" in refusal["message"]) == (False, True)
    assert _tokens(pair.p) == pair.tokens["old"]


def test_a_trainer_that_dies_midway_leaves_the_engine_paused_until_a_push_succeeds(
    pair, folders, spawn, push
):
    push("old", pair.p)
    doomed = spawn(Trainer)
    address = doomed.publish("new", folders["new"])
    doomed.die_at_bucket(50)
    report = cli(
        "weights", "push", pair.p.url, "--version", "new", "--publisher", address, "--json", status=1
    )
    assert "/update_weights gave 500" in report["engines"][0]["error"]
    assert _is_paused(pair.p)
    push("new", pair.p)
    assert _tokens(pair.p) == pair.tokens["new"]


def test_a_version_that_is_not_there_pauses_nothing(pair, tmp_path):
    report = cli(
        "weights", "push", pair.p.url, "--version", 1, "--shared-folder", tmp_path, "--json", status=1
    )
    assert "no safetensors files" in report["engines"][0]["error"]
    assert not _is_paused(pair.p)


def test_a_weight_of_another_shape_fails_the_push(pair, spawn, push):
    trainer = spawn(Trainer)
    trainer.publish("odd", {"model.norm.weight": torch.ones(3), "no.such.weight": torch.ones(1)})
    with pytest.raises(KVError, match="stays paused"):
        trainer.push([pair.p.url])
    push("old", pair.p)
    assert _tokens(pair.p) == pair.tokens["old"]


@pytest.mark.parametrize(("updated", "cause"), [("pd", "lease"), ("d", "ticket")])
def test_a_lease_from_before_an_update_yields_no_old_kv(pair, push, updated, cause):
    def hand_over(meanwhile):
        prefilled = pair.p.post(COMPLETE, BODY | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL})
        meanwhile()
        before = pair.d.metrics()
        tokens = _tokens(pair.d, kv_transfer_params=prefilled["kv_transfer_params"])
        return tokens, pair.d.metrics() - before

    push("old", pair.p, pair.d)
    tokens, counted = hand_over(lambda: push("new", *(getattr(pair, side) for side in updated)))
    assert (tokens, counted[LOADED], counted[f"ascend_kv_misses:{cause}"]) == (pair.tokens["new"], 0, 1)
    assert eventually(lambda: not pair.p.metrics()["kv_cache_usage_perc"])

    push("new", pair.p, pair.d)
    tokens, counted = hand_over(lambda: None)
    assert (tokens, counted[LOADED]) == (pair.tokens["new"], len(BODY["prompt"]) - 1)


def test_pushes_are_told_apart_by_their_content(pair, folders, spawn, push):
    def loaded():
        body = {"cache_salt": new_salt()}
        prefilled = pair.p.post(COMPLETE, BODY | body | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL})
        before = pair.d.metrics()
        _tokens(pair.d, kv_transfer_params=prefilled["kv_transfer_params"], **body)
        return (pair.d.metrics() - before)[LOADED]

    trainer = spawn(Trainer)
    for name, server in (("old", pair.p), ("new", pair.d)):
        trainer.publish("one name", folders[name])
        trainer.push([server.url])
    assert not loaded()
    trainer.publish("one tensor", {"model.norm.weight": torch.ones(_SIZES["hidden_size"])})
    trainer.push([pair.p.url, pair.d.url])
    assert not loaded()
    push("old", pair.p, pair.d)
    assert loaded()


def test_vllms_trainer_interface(pair, folders, push, tmp_path):
    push("old", pair.p)
    arguments = [f"{__package__}.inside_trainer", pair.p.url, str(folders["new"])]
    trainer = Process(CURRENT, arguments, tmp_path / "log")
    assert trainer.wait() == 0, trainer.log.read_text()
    assert _tokens(pair.p, cache_salt="this interface leaves the flush to its caller") == pair.tokens["new"]


@pytest.mark.parametrize("workers", ["1", "2"])
def test_on_vllm_0_23(folders, tmp_path, workers):
    """The server runs in a network namespace of its own, which each client must enter."""
    with ExitStack() as stack:
        server = _serve(stack, "kv_both", folders["old"], tmp_path, "-tp", workers, version="0.23.0")
        python = (
            "nsenter",
            "-U",
            "-n",
            "--preserve-credentials",
            "-t",
            str(server.process.pid),
            sys.executable,
        )

        def tokens():
            command = [*python, "-c", _POST, server.url + COMPLETE, json.dumps(BODY | {"temperature": 0})]
            return json.loads(subprocess.check_output(command))["choices"][0]["token_ids"]

        server.process.await_ready(lambda: "startup complete" in server.process.log.read_text())
        for name in ("old", "new", "old"):
            model = transformers.LlamaForCausalLM.from_pretrained(folders[name])
            expected = model.generate(torch.tensor([BODY["prompt"]]), max_new_tokens=12, eos_token_id=None)
            cli("weights", "push", server.url, "--version", name, "--folder", folders[name], launcher=python)
            assert tokens() == expected[0, -12:].tolist()
