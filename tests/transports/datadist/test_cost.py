import pytest

from ascend_kv.errors import ConfigError
from ascend_kv.transports.datadist import cost, devices, profiles
from benchmarks import modelled
from tests.docs.pages import ROOT

KIB, SLOT = 1 << 10, 8 << 20
A2_ROCE = profiles.load("A2/two-hosts/roce/default")


def deepseek(run):
    return {128 * KIB * run: 61 * 64 // run, 16 * KIB * run: 61 * 64 // run}


def test_the_model_follows_the_vendors_table():
    estimate = cost.estimate(deepseek(run=1), A2_ROCE, SLOT, 122)
    assert (round(estimate.direct_s * 1e3), round(estimate.packed_link_s * 1e3)) == (182, 24)
    assert estimate.prefers_packed
    assert not cost.estimate(deepseek(run=64), A2_ROCE, SLOT, 122).prefers_packed
    assert not cost.estimate(
        deepseek(run=1), profiles.load("a2/two-hosts/roce/hixl_cs"), SLOT, 122
    ).prefers_packed


def test_a_tiny_run_costs_as_much_as_the_smallest_listed():
    assert cost.link_seconds({256: 10}, A2_ROCE) == cost.link_seconds({16 * KIB: 10}, A2_ROCE)


@pytest.mark.parametrize(
    ("device", "same_host", "hixl_cs", "name"),
    [
        ("Ascend910B3", False, False, "a2/two-hosts/roce/default"),
        ("Ascend910B3", True, True, "a2/one-host/hccs/hixl_cs"),
        ("Ascend910_9391", False, True, "a3/two-hosts/roce/hixl_cs"),
        ("Ascend910_9391", False, False, "a3/two-hosts/hccs/default"),
    ],
)
def test_the_default_profile_follows_the_hardware(device, same_host, hixl_cs, name):
    assert profiles.likely(device, same_host=same_host, hixl_cs=hixl_cs) == profiles.load(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_version_1_profile_file_opens(tmp_path, encoding):
    text = '{"version": 1, "source": "me",\r\n"segment_bytes": [8, "16"], "gb_per_s": [1, 2.5], "new": 0}'
    (tmp_path / "link.json").write_text(text, encoding=encoding)
    assert profiles.load(str(tmp_path / "link.json")) == profiles.Profile(1, "me", (8, 16), (1, 2.5))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "the built-in ones are a2/"),
        ("{", "truncated"),
        ('{"version": 2, "source": "", "segment_bytes": [1], "gb_per_s": [1]}', "version 2"),
        ('{"version": 1, "source": "", "segment_bytes": [2, 1], "gb_per_s": [1, 1]}', "must rise"),
        ('{"version": 1, "source": "", "segment_bytes": [1], "gb_per_s": [0]}', "gb_per_s"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "link.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        profiles.load(str(tmp_path / "link.json"))


@pytest.mark.parametrize(
    ("container", "process", "physical"),
    [
        ("6,4", "", [4, 6]),
        ("", "5,2", [5, 2]),
        ("Ascend910-4,Ascend910-6", "1,0", [6, 4]),
        ("2-3", "", [2, 3]),
    ],
)
def test_logical_devices_map_to_physical_ones(monkeypatch, container, process, physical):
    monkeypatch.setenv("ASCEND_VISIBLE_DEVICES", container)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", process)
    assert [devices.physical_id(index) for index in (0, 1)] == physical


def test_device_ips_come_from_hccn_conf(tmp_path):
    conf = tmp_path / "hccn.conf"
    conf.write_bytes(
        b"address_14=198.51.100.14\r\n#address_1=0\r\naddress_1 = 198.51.100.1\r\nIPv6address_2=2001:db8::12"
    )
    assert [devices.device_ip(n, conf) for n in (1, 2, 4)] == ["198.51.100.1", "2001:db8::12", None]


def test_the_docs_have_the_models_table():
    assert modelled.table() in (ROOT / "docs/ascend.md").read_text()


def test_more_launches_make_packing_dearer():
    few, many = (cost.estimate(deepseek(run=1), A2_ROCE, SLOT, copies) for copies in (122, 12_200))
    assert (few.prefers_packed, many.prefers_packed) == (True, False)
