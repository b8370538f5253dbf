"""`ascend-kv doctor` on this host, and on emulated NPUs with stand-ins for the driver's tools."""

import os
import socket
import sys

import pytest

from ascend_kv.base.net import Address
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.registration import Beat, ListStores
from ascend_kv.errors import ConfigError
from ascend_kv.tools.doctor import scope, software
from ascend_kv.transports.datadist import devices
from tests.cli.test_cli import cli
from tests.connector.processes import Program
from tests.rigs import NodeHost, emulated
from tests.support import OWN_NETWORK, TORCHRUN, eventually
from tests.tools.deploy.fleets import deployed, edited, free_ports

CONF = "address_0=198.51.100.10\nnetmask_0=255.255.255.0\naddress_1=198.51.100.11\n"
_HCCN_TOOL = """#!/bin/sh
case $3 in
  -ip) echo "ipaddr:198.51.100.1$2";;
  -link) [ "$2" = "$DOWN" ] && echo "link status: DOWN" || echo "link status: UP";;
  -net_health) echo "net health status: Success";;
  -tls) [ "$2" = "$NO_CERT" ] && { echo "No certificate found, please set certs firstly!" >&2; exit 1; }
    [ "$2" = "$EXPIRED" ] && { echo "The Certificate has expired!"; exit 1; }
    [ "$2" = "$NO_TLS" ] && echo "dev_id:$2, tls switch[0](0:disable, 1:enable)" || echo "tls switch[1]";;
esac
"""


_NPU_SMI = """#!/bin/sh
[ "$2" = -t ] && printf '\\t NPU0 NPU1 CPU Affinity\\nNPU0 X PHB 0-23\\nNPU1 PHB X 24-47\\n'
"""


def doctor(*arguments, ranks=0, **expected):
    if ranks:
        expected["launcher"] = [*OWN_NETWORK, *TORCHRUN, f"--nproc-per-node={ranks}"]
    return cli("doctor", *arguments, **expected)


def problems(report, level="fault"):
    found = [finding for finding in report["findings"] if finding["level"] == level]
    assert all(finding["remedy"] for finding in found)
    return [finding["message"] for finding in found]


def verified(report):
    return [(pair["prefill"], pair["decode"]) for pair in report["pairs"] if not pair["error"]]


@pytest.fixture
def on_two_npus(tmp_path, monkeypatch):
    (tmp_path / "hccn_tool").write_text(_HCCN_TOOL)
    (tmp_path / "hccn_tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def run(conf, *arguments, **expected):
        (tmp_path / "hccn.conf").write_text(conf)
        flags = "--emulate", "--devices", 0, 1, "--hccn-conf", tmp_path / "hccn.conf"
        return doctor(*flags, *arguments, "--json", **expected)

    return run


def test_a_healthy_host_prints_its_matrix():
    printed = doctor()
    assert "2 pairs moved 4 MiB twice with no wrong byte" in printed
    assert "Rows pull from columns" in printed
    assert "Faults: 0" in printed


def test_a_taken_port_is_a_fault():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        report = doctor("--ports", port, "--json", status=1)
    assert problems(report) == [f"port {port}, for --ports, cannot be bound"]


def test_without_cann_it_says_what_to_install():
    (message,) = problems(doctor("--transport", "datadist", "--json", status=1))
    assert "install the CANN toolkit" in message


@pytest.mark.slow
def test_under_torchrun_every_pair_of_a_topology_is_verified(tmp_path):
    sides = {side: {"tp": 2} for side in ("prefill", "decode")}
    deployed(path := edited("qwen-1p1d-a2", tmp_path, hosts=["127.0.0.1"], interface="lo", **sides))
    report = doctor(path, "--emulate", "--json", ranks=2)
    npus = [worker["npu"] for worker in report["workers"]]
    assert sorted((npus[p], npus[d]) for p, d in verified(report)) == [(0, 2), (0, 3), (1, 2), (1, 3)]
    assert report["emulated"]
    assert {pair["gb_per_s"] for pair in report["pairs"]} == {None}


@pytest.mark.slow
def test_the_v0_pipes_pairs_go_through_the_pool(tmp_path):
    ips = [f"198.51.100.{number + 1}" for number in range(4)]
    hosts = [{"address": "127.0.0.1", "devices": "0-3", "device_ips": ips}]
    deployed(path := edited("pipe-v0-a2", tmp_path, hosts=hosts, interface="lo", **free_ports()))
    report = doctor(path, "--emulate", "8.2", "--json")
    assert (report["transport"], verified(report)) == ("pool", [(0, 2), (1, 3)])


@pytest.mark.slow
def test_devices_are_known_by_their_physical_numbers(on_two_npus, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    report = on_two_npus("".join(f"address_{n}=198.51.100.1{n}\n" for n in range(8)))
    assert [worker["ip"] for worker in report["workers"]] == ["198.51.100.14", "198.51.100.16"]
    assert verified(report) == [(1, 0), (0, 1)]


@pytest.mark.slow
def test_a_partial_file_a_dead_nic_and_unequal_tls_are_each_named(on_two_npus, monkeypatch):
    monkeypatch.setenv("NO_TLS", "0")
    monkeypatch.setenv("DOWN", "1")
    report = on_two_npus("address_0=198.51.100.10", status=1)
    missing, tls = problems(report)
    assert "has no address for NPU 1" in missing
    assert tls.startswith("TLS is")
    assert "the NIC of NPU 1 is DOWN, so it has no RoCE" in problems(report, "warning")


@pytest.mark.slow
def test_an_npu_without_a_certificate_is_a_finding(on_two_npus, monkeypatch):
    monkeypatch.setenv("NO_CERT", "1")
    report = on_two_npus(CONF, status=1)
    assert problems(report)[0].startswith("TLS is")
    assert "NPU 1 has no TLS certificate, so it counts as off" in problems(report, "warning")


def test_a_file_that_the_library_cannot_read_a_pair_without_hccs_and_an_unset_mode(on_two_npus, tmp_path):
    (tmp_path / "npu-smi").write_text(_NPU_SMI)
    (tmp_path / "npu-smi").chmod(0o755)
    report = on_two_npus(CONF.replace("11\n", "11\r\n"), status=1)
    conf, hccs = problems(report)
    assert "hccn.conf:3 has a carriage return" in conf
    assert "have no HCCS between them" in hccs
    assert "datadist_mode is unset" in " ".join(problems(report, "warning"))


@pytest.mark.slow
def test_mixed_modes_are_one_fault(tmp_path):
    rank = tmp_path / "rank"
    rank.write_text('#!/bin/sh\nexec "$@" --emulate 9.$RANK')
    rank.chmod(0o755)
    launcher = [*OWN_NETWORK, *TORCHRUN, "--nproc-per-node=2", "--no-python", rank, TORCHRUN[0]]
    report = cli("doctor", "--datadist-mode", "auto", "--json", launcher=launcher, status=1)
    assert "mode is listen on 127.0.0.1; hixl (resource 1.3) on" in problems(report)[0]


@pytest.mark.parametrize(("driver", "cause"), [({}, "unknown"), ({"driver": "25.2.0"}, "too old")])
def test_a_driver_that_may_lack_the_quickest_mode_is_a_warning(driver, cause):
    ours = scope.find(scope.Options(transport="datadist"))
    _, finding = software.check(ours, {"CANN": "9.1.0", **driver})
    assert (finding.level, cause in finding.message) == ("warning", True)
    assert len(list(software.check(ours, {"CANN": "9.1.0", "driver": "25.5.0"}))) == 1


def test_the_ports_of_each_proxy_on_this_host_are_checked(tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    proxy = {"hosts": ["127.0.0.1", "127.0.0.2", "127.0.0.1"]}
    path = edited("qwen-1p1d-a2", tmp_path, hosts=["127.0.0.1"], interface="lo", proxy=proxy)
    wanted = scope.find(scope.Options(path)).ports
    assert {port: script for port, script in wanted.items() if "proxy" in script} == {
        8000: "proxy.sh",
        8001: "proxy.sh",
        8002: "proxy-2.sh",
        8003: "proxy-2.sh",
    }


class _RunningPrefiller(NodeHost):
    """A worker on NPU 0, registered with the proxy as an engine would be."""

    def join(self, proxy, http_port):
        endpoint = self.node._agent.endpoint
        endpoint.server.handle(ListStores, lambda _: [self.node._agent.store.metadata])
        beat = Beat("P", f"127.0.0.1:{http_port}", str(endpoint.address), has_lease_server=True)
        self.heartbeat = Heartbeat(Address("127.0.0.1", proxy), [beat], b"")


@pytest.mark.slow
@pytest.mark.parametrize("running_mode", ["auto", "listen"])
def test_a_new_instance_is_vetted_beside_a_running_fleet(tmp_path, spawn, closing, running_mode):
    ports = free_ports()
    ports["proxy"]["replicas"] = 2  # of which only the second runs
    fields = {"hosts": ["127.0.0.1"], "interface": "lo", "secret": False, **ports}
    folder = deployed(path := edited("qwen-1p1d-a2", tmp_path, **fields))
    path_variable = f"{os.path.dirname(sys.executable)}:{os.defpath}"  # noqa: PTH120
    closing.callback(Program([folder / "proxy-1.sh"], tmp_path / "log", PATH=path_variable).kill)
    closing.enter_context(socket.create_server(("127.0.0.1", ports["first_port"])))  # the running P's
    spawn(_RunningPrefiller, emulated(mode=running_mode)).join(ports["proxy"]["register_port"] + 2, 1)
    assert eventually(lambda: "joined" in (tmp_path / "log").read_text())
    report = doctor(
        path, "--instance", "decode-0.sh", "--emulate", "--json", status=int(running_mode != "auto")
    )
    (finding,) = [each for each in report["findings"] if each["check"] == "fleet"]
    assert ("1 links" if running_mode == "auto" else "datadist_mode is listen") in finding["message"]


@pytest.mark.slow
def test_so_is_one_whose_tls_is_unknown(on_two_npus, monkeypatch):
    monkeypatch.setenv("EXPIRED", "0")
    assert "whether TLS is on for NPU 0" in " ".join(problems(on_two_npus(CONF), "warning"))


@pytest.mark.slow
def test_two_ranks_cannot_claim_one_npu():
    report = doctor("--emulate", "--devices", 3, 3, "--json", ranks=2, status=1)
    assert problems(report) == ["rank 0 on 127.0.0.1 and rank 1 on 127.0.0.1 claim the same NPU 3"]


@pytest.mark.slow
def test_a_pair_that_cannot_link_names_both_ends_and_the_others_are_still_tried(tmp_path):
    """The last rank gets another secret."""
    rank = tmp_path / "rank"
    rank.write_text('#!/bin/sh\nASCEND_KV_SECRET=$((RANK / 2)) exec "$@"')
    rank.chmod(0o755)
    launcher = [*OWN_NETWORK, *TORCHRUN, "--nproc-per-node=3", "--no-python", rank, TORCHRUN[0]]
    report = cli("doctor", "--emulate", "--json", launcher=launcher, status=1)
    secret, *links = problems(report)
    assert "the secret differs" in secret
    assert (verified(report), len(links)) == ([(1, 0), (0, 1)], 4)
    assert min(links).startswith("NPU 0 of 127.0.0.1 cannot pull from NPU 2 of 127.0.0.1")


@pytest.mark.parametrize(
    "text",
    [
        CONF.replace("\n", "\r\n"),
        "\ufeff" + CONF,
        "# by hand\n" + CONF.replace("\n", " # one\n"),
        CONF.replace("=", "\t=\t"),
        CONF.replace("\n", "\n\n \n"),
        CONF.replace("=", '="').replace("\n", '"\n'),
        CONF + CONF,
    ],
    ids=["crlf", "byte-order mark", "comments", "tabs", "blank lines", "quotes", "twice"],
)
def test_hccn_conf_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "hccn.conf").write_bytes(text.encode())
    assert devices.device_ips(tmp_path / "hccn.conf") == {0: "198.51.100.10", 1: "198.51.100.11"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("address_1=198.51.100.12", ":4: address_1 is 198.51.100.12 here, but 198.51.100.11 on line 3"),
        ("address_2=198.51.100", ":4: expected address_2=<an IP address>"),
        ("address_2 198.51.100.12", ":4: expected address_2="),
    ],
)
def test_an_ambiguous_hccn_conf_names_its_line(tmp_path, line, cause):
    (tmp_path / "hccn.conf").write_text(CONF + line)
    with pytest.raises(ConfigError, match=cause):
        devices.device_ips(tmp_path / "hccn.conf")
