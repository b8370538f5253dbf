"""The code blocks that need vLLM or vllm-omni."""

import json
import shlex
from types import SimpleNamespace

import pytest
import yaml

from ascend_kv.pipe import config as pipe_config
from ascend_kv.tools.deploy.placement import load
from tests.connector.environments import CURRENT, environment
from tests.connector.processes import variables_for
from tests.connector.servers import MODEL
from tests.omni import upstream
from tests.support import eventually

from .hosts import ADDRESSES, finish
from .pages import claim

pytestmark = pytest.mark.timeout(1200)
slow, engine = pytest.mark.slow, pytest.mark.engine

README = claim("README", "vllm serve")
PAIR, ROUTER = claim("vllm", "vllm serve"), claim("vllm", "import requests")
PROXIES = claim("proxy", "ascend-kv proxy")
HEARTBEAT, DRAIN = claim("membership", "zmq_address"), claim("membership", "/drain")
TOPOLOGY, DEPLOY, DOCTOR, START, ASK = (
    claim("deployment", words) for words in ("version: 1", "kv deploy", "doctor", "proxy.sh", "kv status")
)
ENGINE, TRAINER, PUSHES, AREAL = (
    claim("weights", words)
    for words in ("vllm serve", "import WeightPublisher", "--folder", "areal_awex_init")
)
STAGES, BY_ITSELF = claim("omni", "stage_id"), claim("omni", "import AscendKVConnector")
V0_CONFIG = claim("ascend", "AscendPipeConnector")

_SMALL = "--dtype float32 --enforce-eager --max-model-len 512 --kv-cache-memory-bytes 134217728"
_QUESTION = json.dumps({"model": MODEL, "prompt": "The capital of France is", "temperature": 0})


@pytest.fixture
def with_vllm(hosts, model):
    """Gives both hosts a `vllm`: the CPU build, with a small cache."""
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables_for(CURRENT).items())
    variables = variables.replace("VLLM_HOST_IP=127.0.0.1", "")
    command = f"{environment(CURRENT).python} -m vllm.entrypoints.cli.main"
    hosts[0].add_command("vllm", f'{variables} exec {command} "$@" {_SMALL}')


def _lines(block):
    return block.replace("MODEL", MODEL).splitlines()


@slow
def test_a_pair_serves_by_hand_and_through_the_readmes_proxy(host, with_vllm):
    *engines, proxy = _lines(README)
    assert engines == _lines(PAIR)
    for line, port in zip(engines, (8100, 8200), strict=True):
        host.serve(line, f"127.0.0.1:{port}/health")
    checks = "assert ticket['remote_port']; print(answer.json()['choices'][0]['text'])"
    assert host.python(ROUTER.replace("MODEL", MODEL) + checks, environment(CURRENT).python).strip()
    host.serve(proxy, "127.0.0.1:8000/readiness")
    assert "Paris" in host.run(f"curl -sf 127.0.0.1:8000/v1/completions -d '{_QUESTION}'")


def test_the_first_topology_fits_its_model(host, tmp_path):
    qwen_7b = {
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "hidden_size": 3584,
    }
    (tmp_path / "config.json").write_text(json.dumps(qwen_7b))
    (tmp_path / "fleet.yaml").write_text(TOPOLOGY.replace("/models/Qwen2.5-7B-Instruct", str(tmp_path)))
    assert "warning" not in host.run(DEPLOY)
    hosts = {f"fleet/{group.name}.sh": group.host.address for group in load(tmp_path / "fleet.yaml").groups}
    assert all(script in line for script, at in hosts.items() for line in START.splitlines() if at in line)


@slow
def test_a_fleet_goes_from_nothing_to_a_served_request(hosts, with_vllm, tmp_path):
    """The topology is the page's, on CPUs and at the sizes that they can hold."""
    first, second = hosts
    small = {
        "model": MODEL,
        "hardware": "cpu",
        "prefill": {"instances": 2, "hosts": ADDRESSES[0]},
        "decode": {"hosts": ADDRESSES[1]},
    }
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(yaml.safe_load(TOPOLOGY) | small))
    first.run(DEPLOY)
    # Doctor looks for vLLM beside itself.
    doctor = f"PYTHONPATH+=:{tmp_path}/installed {DOCTOR}"
    (record := tmp_path / f"installed/vllm-{CURRENT}.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {CURRENT}\n")
    doctors = first.start(doctor), second.start(doctor.replace("--node-rank 0", "--node-rank 1"))
    assert ["Faults: 0" in finish(each) for each in doctors] == [True, False]

    for host, line in zip(hosts, START.splitlines(), strict=True):
        host.start(f"{line}\nwait")
    assert eventually(lambda: first.answers(f"{ADDRESSES[0]}:8000/readiness"), timeout_s=600)
    printed = first.run(ASK)
    assert "Ready." in printed
    assert '"finish_reason"' in printed
    first.run(DRAIN.replace("curl", "curl --fail"))
    assert not first.answers(f"{ADDRESSES[0]}:8000/readiness")


def test_the_proxy_starts_either_way_and_takes_the_heartbeat(host):
    by_heartbeat, by_flags = PROXIES.splitlines()
    host.serve(by_flags, "127.0.0.1:8000/health")
    host.serve(by_heartbeat, f"{ADDRESSES[0]}:8000/health")
    host.python(
        "import msgspec, zmq; dealer = zmq.Context().socket(zmq.DEALER)\n"
        f"dealer.connect('tcp://{ADDRESSES[0]}:8001'); dealer.send(msgspec.msgpack.encode({HEARTBEAT}))\n"
        "dealer.context.destroy(linger=10_000)"
    )
    listed = json.loads(HEARTBEAT)["http_address"]
    assert eventually(lambda: listed in host.run(f"curl -sf {ADDRESSES[0]}:8000/status"))


@slow
def test_weights_are_pushed_in_each_way(host, with_vllm, model):
    host.serve(f"VLLM_PLUGINS=ascend_kv_areal {ENGINE}", "127.0.0.1:8100/health")
    host.python(TRAINER)
    for version, commands, done in ("step-4", PUSHES, "has version"), (1, AREAL, '"success":true'):
        publisher = (
            f"with WeightPublisher(host='{ADDRESSES[0]}', port=41000) as publisher:\n"
            f"    publisher.publish({version!r}, {model!r})\n"
            f"    subprocess.run(['bash', '-ec', {commands.replace('DIR', model)!r}], check=True)"
        )
        printed = host.python(f"import subprocess\nfrom ascend_kv import WeightPublisher\n{publisher}")
        assert printed.count(done) == len(commands.splitlines())


@engine
def test_omni(host):
    upstream.omni()
    stages = yaml.safe_load(STAGES)
    create = f"upstream.create({stages['connectors']['fast']['name']!r}, {{}}).close()"
    assert "torch.Size([4, 4096])" in host.python(f"from tests.omni import upstream\n{create}\n{BY_ITSELF}")


def test_the_v0_config_selects_the_pool():
    config, _ = pipe_config.read(SimpleNamespace(**json.loads(V0_CONFIG)))
    assert (config.uses_pool, config.kv_buffer_size) == (True, 4e9)
