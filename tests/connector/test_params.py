"""Settings and `kv_transfer_params`, as people and routers send them. None of it needs vLLM."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from ascend_kv.base.net import Address
from ascend_kv.connector import params
from ascend_kv.connector.params import PromptInfo, TransferParams
from ascend_kv.errors import ConfigError, TicketError
from ascend_kv.leases.ticket import Ticket
from ascend_kv.vllm_support import connector_config

from .processes import ROOT


def issued(secret: bytes = b"", given=None):
    ticket = Ticket.issue(Address("192.0.2.1", 7000), "a" * 32, "b" * 32, secret)
    request = SimpleNamespace(request_id="request", kv_transfer_params=given)
    return TransferParams(ticket, PromptInfo(5)).as_params(request, "engine")


def settings(kv_port=14579, rank=0, **extra):
    return connector_config.read(SimpleNamespace(kv_port=kv_port, kv_connector_extra_config=extra), rank)


def test_a_router_may_move_an_unsigned_ticket_only():
    moved = {"remote_host": "192.0.2.9"}
    assert TransferParams.parse(issued() | moved, b"").ticket.host == "192.0.2.9"
    assert TransferParams.parse(issued(b"secret") | moved, b"secret").ticket.host == "192.0.2.1"


def test_what_a_client_sent_cannot_pass_for_part_of_the_ticket():
    given = {"signature": "c" * 32, "remote_media": "c" * 32, "remote_port": 1, "hint": 1}
    assert issued(given=given) == issued() | {"hint": 1}


@pytest.mark.parametrize(
    "change",
    [{"remote_num_tokens": -1}, {"remote_num_tokens": None}, {"remote_port": "x"}, {"remote_batch": 1}],
)
def test_a_malformed_ticket_names_its_fault(change):
    with pytest.raises(TicketError, match=r"malformed ticket: .*(port|remote_)"):
        TransferParams.parse(issued() | change, b"")


@pytest.mark.parametrize(
    ("request_id", "place"),
    [
        ("cmpl-a-1-2-0123abcd", ("a-1", 2)),
        ("cmpl-a-2-12345678", ("a", 2)),
        ("cmpl-a-2", ("a", 2)),
        ("1_cmpl-a-0-0123abcd", ("a", 0)),
        ("chatcmpl-a-2-0123abcd", ("", 0)),
    ],
)
def test_a_prompts_place_in_its_list(request_id, place):
    assert params.place_in_batch(request_id) == place


def test_the_default_port_is_unset_and_data_parallel_ranks_count_up():
    assert [settings(rank=3).port, settings("36000").port, settings(36000, rank=3).port] == [0, 36000, 36003]


def test_other_connectors_keys_are_ignored_with_a_warning(caplog):
    assert settings(prefill={"tp_size": 8}, transport="TCP").transport == "tcp"
    assert "unknown config key 'prefill'" in caplog.text


def test_a_bad_value_is_named():
    with pytest.raises(ConfigError, match="bad value 'soon' for first_lease_s"):
        settings(first_lease_s="soon")


def test_the_plugin_loads_nothing_and_needs_no_vllm():
    code = "import sys, ascend_kv.connector.plugin as p; p.register(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
