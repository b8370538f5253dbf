"""Context parallelism and other connectors in a topology, and what the connector would refuse of one."""
# ruff: noqa: E501 (a case reads best on one line)

import json
import re

import pytest

from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import output
from ascend_kv.tools.deploy.placement import load
from ascend_kv.tools.doctor import scope

from .fleets import calls_of, deployed, flag

HEAD = "version: 1\nmodel: {model}\nhosts: [127.0.0.1]\n"
NEW = "hardware: a3\nvllm_ascend: 0.35.0rc1\n"
OLD = "hardware: a3\nvllm_ascend: 0.23.0\n"
POOL = "{kv_connector: AscendStoreConnector, kv_connector_extra_config: {%s}}"
DRAFTS = "prefill: {args: {speculative-config: {num_speculative_tokens: 1}}}\ndecode: {args: {speculative-config.num_speculative_tokens: %d}}"

DENSE = {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 2, "hidden_size": 128}
GDN = {"linear_num_key_heads": 16}
KIMI = {"architectures": ["KimiK31ForConditionalGeneration"], "kv_lora_rank": 512, "linear_attn_config": {"num_heads": 8}}  # fmt: skip


def _named(architecture, **text):
    return {"architectures": [architecture], "text_config": text | {"architectures": None}}


def _written(folder, text, model=None):
    """The topology's own text starts on line 4."""
    if model is not None:
        (folder / "config.json").write_text(json.dumps(DENSE | model))
    (path := folder / "fleet.yaml").write_text(HEAD.format(model=folder) + text)
    return path


def test_pcp_takes_devices_and_dcp_takes_none(tmp_path):
    path = _written(tmp_path, NEW + "prefill: {dp: 2, tp: 2, pcp: 2, dcp: 4}\ndecode: {tp: 4, dcp: 2}")
    folder = deployed(path)
    calls = calls_of(folder / "prefill-0.sh", 2) + calls_of(folder / "decode-0.sh", 1)
    devices = [call["env"]["ASCEND_RT_VISIBLE_DEVICES"] for call in calls]
    assert devices == ["0,1,2,3", "4,5,6,7", "8,9,10,11"]
    assert [flag(call, "--decode-context-parallel-size") for call in calls] == ["4", "4", "2"]
    assert flag(calls[0], "--prefill-context-parallel-size") == "2"
    assert re.findall(r"Ascend910: (\d+)", (folder / "kubernetes.yaml").read_text()) == ["8", "4"]
    workers = scope.find(scope.Options(path, host="127.0.0.1")).workers
    assert [worker.side for worker in workers] == ["prefill"] * 8 + ["decode"] * 4


def test_other_connectors_follow_ours_and_their_text_stays_text(tmp_path):
    odd = 'it\'s "$port" $(exit 1) \\ \0 }}'
    own = f"{{kv_connector: Own, kv_role: kv_both, kv_connector_extra_config: {{note: {json.dumps(odd)}}}}}"
    text = f"other_connectors: [{POOL % 'use_layerwise: false'}]\nkv_load_failure_policy: fail\n"
    text += f"prefill: {{dp: 2, other_connectors: [{own}], kv_load_failure_policy: recompute}}"
    folder = deployed(_written(tmp_path, NEW + text))
    calls = calls_of(folder / "prefill-0.sh", 2) + calls_of(folder / "decode-0.sh", 1)
    configs = [json.loads(flag(call, "--kv-transfer-config")) for call in calls]
    assert [each["kv_load_failure_policy"] for each in configs] == ["recompute", "recompute", "fail"]
    for config, port in zip(configs, (7100, 7101, 7200), strict=True):
        ours, pool, *rest = config["kv_connector_extra_config"]["connectors"]
        assert (config["kv_connector"], ours["kv_connector"]) == ("MultiConnector", "AscendKVConnector")
        assert config["kv_role"] == ours["kv_role"] == pool["kv_role"]
        assert ours["kv_connector_extra_config"]["http_port"] == port
        assert pool["kv_connector_extra_config"] == {"use_layerwise": False, "lookup_rpc_port": port}
        expected = {"kv_connector": "Own", "kv_role": "kv_both", "kv_connector_extra_config": {"note": odd}}
        assert rest == ([] if port == 7200 else [expected])


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        (OLD + "prefill: {pcp: 2}", None, "6: prefill.pcp: prefill_context_parallel_size is 2, and context parallelism needs"),
        ("hardware: cpu\ndecode: {tp: 2, dcp: 2}", None, "5: decode.dcp: decode_context_parallel_size is 2"),
        (NEW + "decode: {pcp: 2}", None, "6: decode.pcp: only prefill"),
        (NEW + "decode: {tp: 4, dcp: 3}", None, "6: decode.dcp: with tp 4 x pp 1, vLLM allows only 1, 2, 4"),
        (NEW + "prefill: {tp: 2, pcp: 4, dcp: 2}", None, "6: prefill.dcp: with tp 2 x pp 1 x pcp 4, vLLM allows only 1, 4, 8"),
        (NEW + "prefill: {tp: 4, pcp: 8}", None, "6: prefill.pcp: an engine of tp 4 x pp 1 x pcp 8 must fit"),
        (NEW + "decode: {tp: 4, dcp: 4}", {}, "6: decode.dcp: vllm-ascend divides tokens among ranks only for models with MLA"),
        (NEW + "prefill: {args: {prefill-context-parallel-size: 2}}", None, "6: prefill.args.prefill-context-parallel-size: give this size as prefill.pcp"),
        (NEW + "args: {enable-sleep-mode: true}", None, "6: args.enable-sleep-mode: --enable-sleep-mode is not supported"),
        (OLD + "decode: {args: {no-calculate-kv-scales: false}}", None, "6: decode.args.no-calculate-kv-scales: --calculate"),
        (NEW + "args: {enable-return-routed-experts: true}", None, "6: args.enable-return-routed-experts: --enable"),
        (NEW + "args: {additional-config: '{\"enable_kv_nz\": true}'}", None, "6: args.additional-config: an engine with enable_kv_nz cannot prefill"),
        (NEW + "prefill: {pcp: 2, args: {additional-config.enable_kvpp: true}}", None, "6: prefill.args.additional-config.enable_kvpp: enable_kvpp is not"),
        (NEW + "decode: {args: {speculative-config: {method: dfly}}}", None, "6: decode.args.speculative-config: the dfly draft"),
        (NEW, _named("HYV4FlashVLForConditionalGeneration"), "2: model: HY4-Flash is not supported"),
        (NEW + "args: {kv-cache-dtype: mxfp8}", {}, "6: args.kv-cache-dtype: the mxfp8 cache of dense attention"),
        (NEW + "args: {use-replayssm: true}", _named("Qwen3_5MoeForConditionalGeneration"), "6: args.use-replayssm: --use-replayssm on a Qwen"),
        (NEW + "prefill: {pcp: 2, dcp: 2}", _named("DeepseekV41ForCausalLM", compress_ratios=[0, 2, 1, 1]), "6: prefill.dcp: decode context parallelism for DeepseekV41"),
        (NEW + "decode: {tp: 4, dcp: 2}", _named("Qwen4ExpForCausalLM", indexer_n_heads=4), "6: decode.dcp: decode context parallelism for Qwen4Exp"),
        (NEW + DRAFTS % 3, GDN, "7: decode.args.speculative-config.num_speculative_tokens: num_speculative_tokens is 1 on prefill and 3"),
        (NEW + "prefill: {args: {speculative-config: {num_speculative_tokens: 1}}}", KIMI, "6: prefill.args.speculative-config: num_speculative_tokens is 1 on prefill and 0"),
        (OLD + "connector: {share_prefixes: yes}", None, "6: connector.share_prefixes: it needs vllm-ascend 0.30"),
        (NEW + "connector: {on_miss: Fail}\nkv_load_failure_policy: recompute", None, "7: kv_load_failure_policy: on_miss is fail"),
        (NEW + f"other_connectors: [{POOL % 'use_layerwise: true, layerwise_num_shared_buffers: 2'}]", None, "6: other_connectors[0].kv_connector_extra_config: AscendStoreConnector with layerwise"),
        (NEW + f"decode: {{other_connectors: [{POOL % 'lookup_rpc_port: 0'}]}}", None, "6: decode.other_connectors[0].kv_connector_extra_config.lookup_rpc_port: deploy gives"),
        (NEW + f"other_connectors: [{POOL % ''}]\ndecode: {{other_connectors: [{POOL % ''}]}}", None, "7: decode.other_connectors[0]: AscendStoreConnector is among the shared"),
        (f"hardware: cpu\nother_connectors: [{POOL % ''}]", None, "5: other_connectors[0].kv_connector: the hardware is cpu"),
        (NEW + "other_connectors: [{kv_connector: MultiConnector}]", None, "6: other_connectors[0].kv_connector: deploy sets up"),
        (NEW + "decode: {other_connectors: [{kv_connector: X, role: kv_both}]}", None, "6: decode.other_connectors[0].role: unknown field; did you mean kv_role?"),
        (NEW + "other_connectors: {kv_connector: X}", None, "6: other_connectors: expected a list"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_refused_once_with_its_line(tmp_path, text, model, message):
    with pytest.raises(ConfigError, match=re.escape(f"fleet.yaml:{message}")) as caught:
        load(_written(tmp_path, text, model))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "model"),
    [
        (OLD + "args: {prefill-context-parallel-size: 1, decode-context-parallel-size: 1}", None),
        (OLD + "prefill: {tp: 2, args: {additional-config: {enable_kvpp: true}}}", None),  # 0.23 has no such option
        (NEW + "args: {additional-config: {enable_kvpp: true}}", None),  # one rank has nothing to divide
        (NEW + "args: {enable-sleep-mode: false, no-calculate-kv-scales: true}", None),
        (NEW + "decode: {args: {additional-config: {enable_kv_nz: true}}}", None),
        (NEW + "args: {kv-cache-dtype: mxfp8}", _named("Qwen4ExpForCausalLM", indexer_n_heads=4)),
        (NEW + "args: {kv-cache-dtype: mxfp8}", None),
        (NEW + "args: {use-replayssm: true}\ndecode: {tp: 8, dcp: 8}", KIMI),
        (NEW + "prefill: {tp: 4, pcp: 2, dcp: 2}\ndecode: {tp: 4, dcp: 2}", {"kv_lora_rank": 512}),
        (OLD + "connector: {share_prefixes: false}", None),
        (NEW + "connector: {share_prefixes: true}", None),
        (NEW + DRAFTS % 1, GDN),
        (NEW + DRAFTS % 5, {"kv_lora_rank": 512}),
        (NEW + "connector: {on_miss: fail}\nprefill: {kv_load_failure_policy: recompute}", None),
    ],
)  # fmt: skip
def test_what_only_resembles_it_is_accepted(tmp_path, text, model):
    assert "decode-0.sh" in output.files(load(_written(tmp_path, text, model)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prefill: {args: {attention-config: {indexer_decode_cp: true}}}", "6: prefill.args.attention-config: indexer_decode_cp is for decode"),
        ("decode: {tp: 2, dcp: 2, args: {block-size: 768, cp-kv-cache-interleave-size: 64}}", "must equal the block size, 768"),
    ],
)  # fmt: skip
def test_tokens_that_cannot_be_divided_so_are_refused(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(_written(tmp_path, NEW + text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decode: {args: {speculative-config: {method: mtp}}}", "prefill has no draft model"),
        ("decode: {args: {speculative-config: {method: ngram}}}", None),
        ("args: {speculative-config: {method: mtp}, mamba-ssm-cache-dtype: float32}", None),
        ("prefill: {args: {mamba-ssm-cache-dtype: float32}}", "prefill.args.mamba-ssm-cache-dtype: mamba_ssm_cache_dtype differs"),
        ("decode: {args: {attention-config.indexer_kv_dtype: int8}}", "indexer_kv_dtype differs"),
        ("prefill: {args: {nnodes: 4}}", "each engine on one host"),
    ],
)  # fmt: skip
def test_what_may_fail_every_request_gets_a_warning(tmp_path, caplog, text, message):
    load(_written(tmp_path, NEW + text, {}))
    assert message in caplog.text if message else not caplog.text
