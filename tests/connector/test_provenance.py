"""KV is used only by an engine that would compute the same: by its weights, settings, adapter and media."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from .environments import CURRENT
from .trio import COMPUTED, CONSUMER, LOADED, PRODUCER, TO_PREFILL, Trio, new_salt, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]
slow = pytest.mark.slow
on_both_versions = pytest.mark.parametrize("nursery", [CURRENT, "0.23.0"], indirect=True)

PROMPT = prompt_of(230)
IMAGE_PROMPT = prompt_of(20)
NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


@pytest.fixture
def nursery(nurseries, request):
    nursery = nurseries(getattr(request, "param", CURRENT))
    yield nursery
    nursery.kill_children()


def start(nursery, *engines):
    """Each engine is a model's folder and its options."""
    return nursery.build("engine:Engine", *(((str(model),), options) for model, options in engines))


def copy_of(nursery, folder, family="llama", tuned=None):
    shutil.copytree(nursery.model(family), folder)
    if tuned:
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | {tuned: -tensors[tuned]}, folder / "new", {"format": "pt"})
        (folder / "new").rename(folder / "model.safetensors")
    return folder


def with_settings(role, **extra):
    return {"transfer": role["transfer"] | {"kv_connector_extra_config": extra}}


def test_another_checkpoint_under_one_name_is_a_miss_and_leaves_nothing_behind(nursery, tmp_path):
    new = copy_of(nursery, tmp_path / "new", tuned="model.layers.0.self_attn.v_proj.weight")
    name = {"served_model_name": "policy"}
    p, d = start(nursery, (nursery.model("llama"), name | PRODUCER), (new, name | CONSUMER))
    trio, salt = Trio(p, d, d), new_salt()
    expected = trio.alone(PROMPT)
    assert expected != p.generate(PROMPT)["tokens"]
    decoded = trio.hand_over(PROMPT, salt)
    assert (decoded.tokens, decoded.counted[LOADED], decoded.counted["ascend_kv_misses:ticket"]) == (
        expected,
        0,
        1,
    )
    assert trio.decode(PROMPT, None, salt).tokens == expected
    assert "the engines differ in the weights (" in nursery.log.read_text()


@slow
@pytest.mark.parametrize(("file", "load_format"), [("consolidated.safetensors", "auto"), ("model.pt", "pt")])
def test_of_two_checkpoints_in_one_folder_the_loaded_one_counts(nursery, tmp_path, file, load_format):
    folder = copy_of(nursery, tmp_path / "both")
    tuned = copy_of(nursery, tmp_path / "tuned", tuned="model.layers.0.self_attn.v_proj.weight")
    (torch.save if load_format == "pt" else save_file)(load_file(tuned / "model.safetensors"), folder / file)
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    p, d = start(
        nursery,
        (folder, PRODUCER | {"load_format": load_format}),
        (folder, CONSUMER | {"load_format": "safetensors"}),
    )
    trio = Trio(p, d, d)
    assert (expected := trio.alone(PROMPT)) != p.generate(PROMPT)["tokens"]
    decoded = trio.hand_over(PROMPT)
    assert (decoded.tokens, decoded.counted[LOADED]) == (expected, 0)


@slow
@on_both_versions
def test_path_name_parallel_size_and_context_limit_do_not_count(nursery, tmp_path):
    other = {"tensor_parallel_size": 2, "max_model_len": 512, "seed": 3}
    p, d = start(
        nursery, (nursery.model("llama"), PRODUCER), (copy_of(nursery, tmp_path / "b"), other | CONSUMER)
    )
    decoded = Trio(p, d, d).hand_over(PROMPT)
    assert (decoded.tokens, decoded.counted[LOADED]) == (Trio(p, d, d).alone(PROMPT), 229)


@slow
@on_both_versions
def test_an_override_is_a_miss_until_either_side_declares_it_compatible(nursery):
    rope = {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}}
    p, d = nursery.engines("llama", PRODUCER | rope, CONSUMER)
    decoded = Trio(p, d, d).hand_over(PROMPT)
    assert (decoded.tokens, decoded.counted[LOADED]) == (Trio(p, d, d).alone(PROMPT), 0)
    ((theirs, ours),) = re.findall(
        r"differ in rope_parameters .*500.*fingerprint is (\w+) and ours (\w+)", nursery.log.read_text()
    )
    new_p, new_d = nursery.engines(
        "llama",
        with_settings(PRODUCER, compatible_fingerprints=[ours]) | rope,
        with_settings(CONSUMER, compatible_fingerprints=f"{'0' * 16}, {theirs}"),
    )
    for trio in (Trio(new_p, d, d), Trio(p, new_d, d)):
        assert trio.hand_over(PROMPT).counted[LOADED] == 229


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    names = [f"base_model.model.model.layers.{layer}.self_attn.v_proj" for layer in range(4)]
    shapes = {"lora_A": (8, 256), "lora_B": (256, 8)}
    tensors = {f"{name}.{part}.weight": torch.randn(shapes[part]) / 4 for name in names for part in shapes}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}')
    return str(folder)


@slow
@on_both_versions
def test_an_adapter_is_known_by_the_content_that_was_loaded(nursery, tmp_path):
    trio = Trio.start(nursery, "llama", enable_lora=True, max_lora_rank=8)
    salt = new_salt()  # one for all, so that KV left in a prefix cache would show

    def hand_over(length):
        prompt = PROMPT[:length]
        decoded = trio.decode(prompt, trio.prefill(prompt, salt, lora="x"), salt, lora="x")
        assert decoded.tokens == trio.alone(prompt, lora="x")
        trio.await_empty()
        return bool(decoded.counted[LOADED])

    def load(folder, *engines, **how):
        for engine in engines:
            engine.load_lora("x", folder, **how)

    load(save_adapter(tmp_path / "old", 1), trio.p)
    load(save_adapter(tmp_path / "copy", 1), trio.d, trio.single)
    assert hand_over(70)
    old_tokens = trio.alone(PROMPT, lora="x")

    load(new := save_adapter(tmp_path / "new", 2), trio.d, trio.single)
    assert trio.alone(PROMPT, lora="x") != old_tokens
    assert not hand_over(100)
    assert "LoRA 'x' has other content on the peer" in nursery.log.read_text()

    load(new, trio.p)
    save_adapter(tmp_path / "new", 3)  # before P has had a request for it
    load(new, trio.d, trio.single, in_place=True)
    assert not hand_over(140)

    load(new, trio.p, in_place=True)
    assert hand_over(230)


@slow
@pytest.mark.parametrize("on_p", [NO_CACHES, {}], ids=["no caches", "caches on P"])
def test_a_ticket_serves_its_own_image_whatever_vllm_calls_it(nursery, on_p):
    p, d = nursery.engines(
        "blip", *({"skip_tokenizer_init": False} | e for e in (PRODUCER | on_p, CONSUMER | NO_CACHES))
    )
    trio = Trio(p, d, d)

    def hand_over(on_p, on_d):
        params = p.generate(IMAGE_PROMPT, TO_PREFILL, max_tokens=1, image=on_p)["params"]
        return trio.decode(IMAGE_PROMPT, params, None, image=on_d)

    # The first goes under the same count on both sides, and the last under different counts.
    wrong, _, right = hand_over(1, 2), p.generate(IMAGE_PROMPT, image=9), hand_over(1, 1)
    assert (wrong.tokens, wrong.counted[LOADED]) == (trio.alone(IMAGE_PROMPT, image=2), 0)
    assert (right.tokens, right.counted[COMPUTED]) == (trio.alone(IMAGE_PROMPT, image=1), 1)
    assert wrong.tokens != right.tokens
    trio.await_empty()


@slow
@pytest.mark.parametrize("is_moved", [False, True], ids=["one path", "two paths"])
def test_with_vllms_caches_on_too(nursery, tmp_path, is_moved):
    """vLLM's hash of an image covers the model's path, and a client may send a uuid in its place."""
    model, common = nursery.model("blip"), {"skip_tokenizer_init": False}
    elsewhere = copy_of(nursery, tmp_path / "b", "blip") if is_moved else model
    p, d = start(nursery, (model, common | PRODUCER), (elsewhere, common | CONSUMER))
    for on_p, on_d, uuid in [(1, 1, None), (2, 3, None), (4, 4, "a"), (5, 6, "b")]:
        params = p.generate(IMAGE_PROMPT, TO_PREFILL, max_tokens=1, image=on_p, uuid=uuid)["params"]
        decoded = Trio(p, d, d).decode(IMAGE_PROMPT, params, None, image=on_d, uuid=uuid)
        assert decoded.tokens == Trio(p, d, d).alone(IMAGE_PROMPT, image=on_d)
        assert bool(decoded.counted[LOADED]) == (on_p == on_d)
