"""Models at their real head sizes. Random bytes in P's real caches must reach the same places on D."""

import numpy as np
import pytest

from tests.connector.trio import CONSUMER, PRODUCER, TO_PREFILL, prompt_of

from .setups import LINES, PAGED_LINES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

WITHOUT_MODEL = {
    "worker_cls": "tests.ascend.inside.extension.WorkerWithoutModel",
    "distributed_executor_backend": "mp",  # in one process, 0.30 cannot start DeepSeek V4
    "async_scheduling": False,
    "load_format": "dummy",
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 128 << 20,
    "max_model_len": 2048,
    "max_num_batched_tokens": 2048,
}
INT8_BY_OPTION = {"additional_config": {"enable_sparse_sfa_c8": True, "enable_sparse_li_c8": True}}
INT8_BY_FLAG = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
CASES = {
    "v3.2": ("v3.2", {}, LINES),
    "v3.2-c8": ("v3.2", INT8_BY_OPTION, ["0.23"]),
    "v3.2-int8": ("v3.2", INT8_BY_FLAG, PAGED_LINES),
    "v4-32": ("v4", {"block_size": 32}, LINES),
    "v4-64": ("v4", {"block_size": 64}, LINES),
    "v4-128": ("v4", {"block_size": 128}, LINES),
    "qwen3-next": ("qwen3-next", {}, LINES),
    "qwen3-next-hnd": ("qwen3-next", {"env": {"VLLM_KV_CACHE_LAYOUT": "HND"}}, PAGED_LINES),
}


def contents(engine, tables, *, is_latent, heads_first):
    """The whole model's caches, put together from the ranks' shares without the connector's help."""
    by_rank = engine.in_workers("read_blocks", tables)
    found = {}
    for layer in tables:
        for index, shares in enumerate(zip(*(each[layer] for each in by_rank), strict=True)):
            if is_latent:
                assert all(np.array_equal(share, shares[0]) for share in shares)
                found[layer, index] = shares[0]
            elif "linear_attn" not in layer:
                found[layer, index] = np.concatenate(shares, axis=2 if heads_first else 3)
            elif index == 1:
                found[layer, index] = np.concatenate(shares, axis=2)
            else:  # the conv state is Q, K and V side by side, and V is as wide as both the others
                quarter = shares[0].shape[-1] // 4
                split = [np.split(share, [quarter, 2 * quarter], axis=-1) for share in shares]
                found[layer, index] = np.concatenate(
                    [q for part in zip(*split, strict=True) for q in part], -1
                )
    return found


@pytest.mark.parametrize("ranks", [(1, 2), (2, 1)], ids=["1to2", "2to1"])
@pytest.mark.parametrize(
    ("line", "family", "options"),
    [
        pytest.param(line, family, options, id=f"{line}-{name}")
        for name, (family, options, lines) in CASES.items()
        for line in lines
    ],
)
def test_every_block_arrives(nursery, family, options, ranks):
    sides = zip((PRODUCER, CONSUMER), ranks, strict=True)
    p, d = nursery.engines(
        family, *(WITHOUT_MODEL | options | role | {"tensor_parallel_size": size} for role, size in sides)
    )
    kinds = {"is_latent": family != "qwen3-next", "heads_first": "env" in options}
    p.generate(prompt_of(200), max_tokens=1)  # so that the two sides' block ids differ
    for length in (1300, 513, 512, 131):
        prompt = prompt_of(length)
        params = p.generate(prompt, TO_PREFILL, max_tokens=1)["params"]
        held = {layer: {at: b for at, b in enumerate(table) if b} for layer, table in p.held_blocks().items()}
        p.in_workers(
            "randomize_blocks", {k: list(v.values()) for k, v in held.items()}, not kinds["is_latent"]
        )

        d.pause()
        name = d.submit(prompt, params, max_tokens=1)
        d.step_until("WAITING_FOR_REMOTE_KVS")
        given = {
            layer: {at: b for at, b in enumerate(table) if b} for layer, table in d.held_blocks().items()
        }
        assert d.collect(name)["reason"] == "length"

        # P may hold one block more: for the last token, which D computes, or with a state that it caches.
        assert all(given[layer] and len(held[layer].keys() - given[layer]) <= 1 for layer in held)
        sent = contents(p, {layer: [held[layer][at] for at in given[layer]] for layer in held}, **kinds)
        received = contents(d, {layer: list(given[layer].values()) for layer in held}, **kinds)
        assert all(blocks.any() for blocks in sent.values())
        assert [key for key in sent if not np.array_equal(sent[key], received[key])] == [], length
