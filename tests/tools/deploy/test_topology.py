"""Reading topology files as people type and save them."""
# ruff: noqa: E501 (a case reads best on one line)

import json
import re

import pytest

from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import output
from ascend_kv.tools.deploy.placement import load

from .fleets import READY, TOPOLOGIES

DEEPSEEK = (READY / "deepseek-2p1d-a3.yaml").read_text()
SMALL = """\
version: 1
model: /models/m
hardware: a2
hosts:
  - 192.0.2.1
  - address: 192.0.2.2
    devices: 0-3
interface: eth0
prefill:
  tp: 2
decode:
  tp: 2
"""


def _load(tmp_path, text):
    path = tmp_path / "fleet.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(path)


@pytest.mark.parametrize(
    "respell",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: "\ufeff" + text, id="byte-order mark"),
        pytest.param(lambda text: text.replace("\n", " # why: not\n# more\n"), id="comments"),
        pytest.param(lambda text: text.replace("\n", "\n\n \n"), id="blank lines"),
        pytest.param(lambda text: text.replace("  ", "\t"), id="indented by tabs"),
        pytest.param(lambda text: text.replace("\n  ", "\n\t"), id="a tab, then spaces"),
        pytest.param(lambda text: text.replace(", ", ",\t").replace("  #", "\t#\t"), id="tabs in lists"),
        pytest.param(lambda text: text.replace(": ", ":\t").replace("\n", "\t\n\t\n"), id="stray tabs"),
        pytest.param(
            lambda text: re.sub(r"(?<=[ \[])([\d.]+)(?=[\n,\]}])", r'"\1"', text), id="quoted numbers"
        ),
        pytest.param(lambda text: text.replace("true", "'True'").replace("false", "no"), id="truth values"),
        pytest.param(lambda text: text.replace(" max-model-len", " --max_model_len"), id="flag spellings"),
        pytest.param(
            lambda text: text.replace(" enforce-eager: true", " no-enforce-eager: false"), id="negation"
        ),
        pytest.param(lambda text: text.replace("a3", "A3").replace("0.23.0", "v0.23.0"), id="names"),
        pytest.param(lambda text: text.replace("  dp: 2\n", "  <<: {dp: 2, tp: 1}\n  pp:\n"), id="merge"),
    ],
)
def test_another_spelling_gives_the_same_files(tmp_path, respell):
    assert respell(DEEPSEEK) != DEEPSEEK
    assert output.files(_load(tmp_path, respell(DEEPSEEK))) == output.files(_load(tmp_path, DEEPSEEK))


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("a\tb\t# why", "a\tb"),
        ("'\ta \t\tb\t'", "\ta \t\tb\t"),
        ('"a\tb\\\tc\\td"', "a\tb\tc\td"),
        ("'a        b'\t", "a        b"),
        ("a\t\n\t\tb", "a b"),
        ('"a\t\n\t\tb"', "a b"),
        ("|\n\t\ta\n\t\t  b\n", "a\n  b\n"),
        ("|\n\t\ta\tb\n\t\t\tc\n", "a\tb\n\tc\n"),
    ],
)
def test_a_tab_is_kept_inside_a_value_and_is_white_space_around_it(tmp_path, typed, value):
    assert _load(tmp_path, f"{SMALL}env:\n\tA:\t{typed}").topology.env == {"A": value}


def test_tabs_line_up_the_fields_of_a_list_item(tmp_path):
    tabbed = SMALL.replace("  - ", "-\t").replace("    devices", " \tdevices")
    assert _load(tmp_path, tabbed) == _load(tmp_path, SMALL)


def test_values_stay_as_they_were_typed(tmp_path):
    topology = _load(tmp_path, SMALL + "env: {A: 010, B: 1.10, C: no, D: 12:30, E: ''}").topology
    assert topology.env == {"A": "010", "B": "1.10", "C": "no", "D": "12:30", "E": ""}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1\n", "", "1: version: a topology starts with `version: 1`"),
        ("version: 1", "version: 2\nnovel: 1", "1: version: the file is of format 2, and this ascend-kv reads format 1"),
        ("model: /models/m\n", "", "1: model: this field is required"),
        ("/models/m", "--help", "2: model: bad value '--help'"),
        ("a2", "a5", "3: hardware: bad value 'a5': Input should be 'a2', 'a3' or 'cpu'"),
        ("192.0.2.1", "node1", "5: hosts[0].address: bad value 'node1': expected an IPv4 address"),
        ("192.0.2.1", "0.0.0.0", "5: hosts[0].address: bad value '0.0.0.0': expected the address of one host"),
        ("192.0.2.1", "127.0.0.1", "5: hosts[0]: the other hosts cannot reach 127.0.0.1"),
        ("192.0.2.2", "192.0.2.1", "6: hosts[1]: 192.0.2.1 is listed twice"),
        ("0-3", "0-3,2", "7: hosts[1].devices: bad value '0-3,2': two processes would claim device 2"),
        ("devices", "device", "7: hosts[1].device: unknown field; did you mean devices?"),
        ("interface: eth0\n", "", "1: interface: name the network interface that has 192.0.2.1"),
        ("prefill:", "prefil:", "9: prefil: unknown field; did you mean prefill?"),
        ("prefill:\n  tp: 2", "prefill:\n  tp: two", "10: prefill.tp: bad value 'two'"),
        ("prefill:\n  tp: 2", "prefill:\n  tp: 16", "10: prefill.tp: an engine of tp 16 x pp 1 must fit on one host"),
        ("prefill:\n  tp: 2", "prefill:\n  tp:2", "9: prefill: bad value 'tp:2': expected fields"),
        ("decode:\n  tp: 2", "decode: {tp:8}", "11: decode.tp:8: expected `name: value`, with a space after the colon"),
        ("decode:\n  tp: 2", "decode: {dp: 2, tp 4}", "11: decode.tp 4: expected `name: value`"),
        ("address: 192.0.2.2\n    devices: 0-3", "{address: 192.0.2.2, devices: 0-3,6}", "6: hosts[1].6: expected `name: value`"),
        ("0-3", "0-3,7-4", "7: hosts[1].devices: bad value '0-3,7-4': the range 7-4 runs backwards"),
        ("prefill:\n", "prefill:\n  tp: 4\n", "11: prefill.tp: given twice, first on line 10"),
        ("prefill:\n", "prefill:\n\tdp: 1\n", "11: not valid YAML: expected <block end>, but found '<block mapping start>', while parsing a block mapping on line 1; the tab on line 10 counts as 8 spaces"),
        ("prefill:\n  tp: 2", "prefill:\n  tp: 2\n\tdp: 1", "11: not valid YAML: mapping values are not allowed here"),
        ("decode:\n", "decode:\n  instances: 6\n", "11: decode: instance 5 (dp 1 x tp 2 x pp 1) needs 1 host(s)"),
        ("decode:\n", "decode:\n  hosts: [192.0.2.9]\n", "12: decode.hosts: 192.0.2.9 is not among"),
        ("decode:\n", "decode:\n  args: {dtype: half}\n", "12: decode.args.dtype: it must be equal on both sides"),
        ("eth0", "[eth0", "9: not valid YAML: expected ',' or ']', but got ':', while parsing a flow sequence on line 8"),
    ],
)  # fmt: skip
def test_a_mistake_names_its_line_and_field(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=re.escape(f"fleet.yaml:{message}")):
        _load(tmp_path, SMALL.replace(old, new))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vllm_ascend: 0.11.0", "vllm_ascend: choose 0.23.0 or later, or 0.9.1"),
        ("args: {port: 1}", "args.port: this is worked out from the rest of the topology"),
        ("args: {tensor-parallel: 8}", "args.tensor-parallel: this is worked out from the rest of the topology"),
        ("args: {max-num-seqs: 1, max_num_seqs: 2}", "args: max-num-seqs and max_num_seqs are one flag, but their values differ"),
        ("prepend_path: {PATH: '/opt/bin:'}", "prepend_path.PATH[0]: bad value '/opt/bin:': expected a folder"),
        ("args: {enforce-eager: }", "args.enforce-eager: it has no value; write true"),
        ("args: {served-model-name: [a, --port]}", "args.served-model-name: vLLM would take an item"),
        ('args: {a: "\\0"}', "args.a: bad value '\\x00': expected text that a shell can hold"),
        ("args: {'a;b': 1}", "args.a;b: expected the long name of a flag"),
        ("env: {'A;B': 1}", "env.A;B: expected the name of an environment variable"),
        ("connector: {timeout: 1}", "connector.timeout: unknown field; did you mean timeout_s?"),
        ("connector: {transport: rdma}", "connector.transport: bad value 'rdma'"),
        ("first_port: 19900", "first_port: 19900-20299, for the engines, clashes with 20000-35999, for Mooncake"),
        ("first_port: 65500", "first_port: the engines would take 65500-65899, past the last port"),
        ("proxy: {port: 7200}", "proxy.port: 7200, for the proxy's HTTP, clashes with 7100-7499"),
        ("proxy: {port: 8001}", "proxy.register_port: 8001, for the proxy's registration, clashes with 8001"),
        ("proxy: {host: 127.0.0.1}", "proxy.host: the other hosts cannot reach 127.0.0.1"),
        ("kubernetes: {model_claim: weights, image: $(id)}", "kubernetes.image: bad value '$(id)'"),
        ("drain_timeout_s: 2m", "drain_timeout_s: bad value '2m'"),
        ("proxy: {replica: 2}", "proxy.replica: unknown field; did you mean replicas?"),
        ("proxy: {replicas: 0}", "proxy.replicas: bad value '0'"),
        ("proxy: {replicas: 2, register_port: 8002}", "proxy.port: 8002, for proxy-1's HTTP, clashes with 8002, for the proxy's registration"),
        ("proxy: {replicas: 3, hosts: [192.0.2.1]}", "proxy.hosts: list one for each of the 3 replicas"),
        ("proxy: {host: 192.0.2.1, hosts: [192.0.2.2]}", "proxy.hosts: give host for all the replicas, or hosts"),
        ("proxy: {hosts: [192.0.2.1, 127.0.0.1]}", "proxy.hosts: the other hosts cannot reach 127.0.0.1"),
        ("proxy: {skip_prefill: always}", "proxy.skip_prefill: bad value 'always': Input should be 'never', 'fallback' or 'auto'"),
        ("kubernetes: {proxy: {nodeSelector: {a: b}}}", "kubernetes.proxy.nodeSelector: unknown field; did you mean node_selector?"),
        ("kubernetes: {decode: {node_selector: {a: b c}}}", "kubernetes.decode.node_selector.a: bad value 'b c'"),
        ("kubernetes: {engines: {tolerations: {key: a}}}", "kubernetes.engines.tolerations: expected a list; start each"),
        ("kubernetes: {engines: {tolerations: [{key: a, efect: b}]}}", "kubernetes.engines.tolerations[0].efect: unknown field; did you mean effect?"),
        ("kubernetes: {engines: {tolerations: [{value: a}]}}", "kubernetes.engines.tolerations[0]: it needs a key"),
        ("kubernetes: {engines: {tolerations: [{operator: Exists, value: a}]}}", "kubernetes.engines.tolerations[0]: the operator Exists takes no value"),
        ("kubernetes: {engines: {tolerations: [{key: a, tolerationSeconds: 0}]}}", "kubernetes.engines.tolerations[0]: tolerationSeconds needs"),
        ("kubernetes: {engines: {resources: {memory: 1Gi}}}", "kubernetes.engines.resources.memory: unknown field; choose from limits, requests"),
        ("kubernetes: {engines: {resources: {limits: {memory: 64GB}}}}", "kubernetes.engines.resources.limits.memory: bad value '64GB': expected an amount"),
        ("kubernetes: {decode: {resources: {limits: {huawei.com/Ascend910: 1}}}}", "kubernetes.decode.resources.limits.huawei.com/Ascend910: this is worked out"),
        ("kubernetes: {engines: {secret_env: {A: {nam: a}}}}", "kubernetes.engines.secret_env.A.name: this field is required"),
        ("kubernetes: {decode: {secret_env: {A: {name: a}}}}\nenv: {A: b}", "kubernetes.decode.secret_env.A: env has it too"),
        ("kubernetes: {proxy: {secret_env: {ASCEND_KV_SECRET: {name: a}}}}", "kubernetes.proxy.secret_env.ASCEND_KV_SECRET: deploy makes the fleet's secret"),
        ("name: caf\xe9".encode("latin-1"), "this is not UTF-8"),
    ],
)  # fmt: skip
def test_so_does_a_mistake_in_an_optional_field(tmp_path, line, message):
    with pytest.raises(ConfigError, match=re.escape(f"fleet.yaml:13: {message}")):
        _load(tmp_path, SMALL.encode() + (line if isinstance(line, bytes) else line.encode()))


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ('env: {LD_LIBRARY_PATH: "/usr/local/lib:$LD_LIBRARY_PATH"}', "13: env.LD_LIBRARY_PATH: values stay text, so $ is not expanded; to extend the variable, use prepend_path"),
        ("args:\n  download-dir: ${HOME}/models", "14: args.download-dir: values stay text, so $ is not expanded; write out"),
        ("connector: {link_profile: ~/link.json}", "13: connector.link_profile: values stay text, so ~ is not expanded"),
        ("  env:\n    A: b\n    instances: 2", "15: decode.env.instances: this is passed on in env; is it indented too far?"),
        ("env:\n\tA: b", "14: this tab counts as 8 spaces, and line 5 is indented by spaces"),
        ("  dp:", "13: decode.dp: this is blank, so it is 1"),
        ("args:\n  served-model-name: qwen\n    enforce-eager", "15: YAML joins this line to the one above, as the value 'qwen enforce-eager'"),
        ("args:\n  max-model-len: 8192,", "14: args.max-model-len: the value is passed on whole, with a comma at its end"),
        ("prepend_path:\n  PATH: /a, /b", "14: prepend_path.PATH: the value is passed on whole, with a comma between folders"),
        ("env:\n  A: !important b", "14: YAML drops a word that starts with !"),
    ],
)  # fmt: skip
def test_a_likely_mistake_is_a_warning(tmp_path, caplog, lines, warning):
    _load(tmp_path, SMALL + lines)
    (message,) = caplog.messages
    assert f"fleet.yaml:{warning}" in message


def test_the_ready_topologies_give_no_warning(caplog):
    assert [load(path).groups for path in TOPOLOGIES]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("heads", "decode", "message"),
    [
        ({}, "tp: 8", "decode.tp: 8 ranks cannot share the model's 28 attention heads and 4 KV heads; choose from 1, 2, 4"),
        ({}, "tp: 7", "decode.tp: 7 ranks cannot share"),
        ({"num_attention_heads": 32, "linear_num_key_heads": 4}, "tp: 8", "and 4 in its linear layers"),
        ({"num_attention_heads": 32}, "tp: 8", None),
        ({}, "tp: 8\n  args: {hf-overrides: {num_attention_heads: 32}}", None),
    ],
)  # fmt: skip
def test_parallel_sizes_are_checked_against_the_models_config(tmp_path, heads, decode, message):
    fields = {
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "hidden_size": 3584,
    }
    (tmp_path / "config.json").write_text(json.dumps({"text_config": fields | heads}))
    text = SMALL.replace("/models/m", str(tmp_path)).replace("0-3", "0-7").removesuffix("tp: 2\n") + decode
    if message:
        with pytest.raises(ConfigError, match=f"yaml:12: .*{re.escape(message)}"):
            _load(tmp_path, text)
    else:
        assert _load(tmp_path, text).topology.decode.tp == 8


def test_a_config_that_cannot_be_read_is_a_warning(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"num_attention_heads": 3,}')
    _load(tmp_path, SMALL.replace("/models/m", str(tmp_path)))
    assert "fleet.yaml:2: model: the parallel sizes are not checked" in caplog.text


def test_all_bad_values_are_listed_at_once(tmp_path):
    with pytest.raises(ConfigError) as caught:
        _load(tmp_path, SMALL.replace("tp: 2", "tp: 0").replace("a2", "gpu"))
    assert re.findall(r"yaml:(\d+): (\S+):", str(caught.value)) == [
        ("3", "hardware"),
        ("10", "prefill.tp"),
        ("12", "decode.tp"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "secret: hunter2",
        "connector: {secret: hunter2}",
        "env: {ASCEND_KV_SECRET: hunter2}",
        "args: {api_key: hunter2}",
        "kubernetes: {engines: {secret_env: {HF_TOKEN: hunter2}}}",
        "kubernetes: {engines: {secret_env: {HF_TOKEN: {name: hf_hunter2}}}}",
        "kubernetes: {engines: {secret_env: {HF_TOKEN: {name: a, value: hunter2}}}}",
        "kubernetes: {engines: {secret_env: [HF_TOKEN=hunter2]}}",
    ],
)
def test_a_secret_in_the_file_is_refused_and_not_repeated(tmp_path, line):
    with pytest.raises(ConfigError, match=":13: ") as caught:
        _load(tmp_path, SMALL + line)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "a topology starts with"),
        ("a: &a [*a]", "an alias contains itself"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "more than 100,000",
        ),
        (SMALL + "vllm_ascend: 0.9.1", r"hosts\[0\].device_ips: the V0 pipe needs one for each of the 8"),
        (SMALL + "  dp: 2\nvllm_ascend: 0.9.1", "decode.dp: the V0 pipe has tensor parallelism only"),
    ],
    ids=["empty", "loop", "aliases", "no device IPs", "V0 with dp"],
)
def test_an_impossible_file_is_refused(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        _load(tmp_path, text)
