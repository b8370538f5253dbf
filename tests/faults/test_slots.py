"""A staging slot can be lost while the lease of its blocks still holds."""

import threading

import torch

from ascend_kv import Node
from ascend_kv.core.packed import Packer
from ascend_kv.transports.host.transport import HostLink
from tests.faults.sabotage import lenient
from tests.support import eventually


def _read_a_slot_that_was_refilled(monkeypatch):
    """A mapped arena stops nobody. Gives the block that arrived, which should be all ones."""
    stalled, may_go_on, read = threading.Event(), threading.Event(), HostLink.read

    def stall_once(*args):
        if not stalled.is_set():
            stalled.set()
            may_go_on.wait(60)
        read(*args)

    def as_to_the_release(link, *args):
        connect(link, *args)
        link.confirms = link.takes_orders = False

    connect = HostLink.__init__
    monkeypatch.setattr(HostLink, "__init__", as_to_the_release)
    source, into = torch.arange(3).repeat(64, 1).T.contiguous(), torch.zeros(2, 64, dtype=torch.int64)
    with (
        Node([source], timeout_s=0.5, lease_s=60) as owner,
        Node([into], route="packed") as slow,
        Node([into], route="packed") as other,
    ):
        slow.pull(owner.offer([0]).ticket, [0]).result()  # which maps the arena
        monkeypatch.setattr(HostLink, "read", stall_once)
        late = slow.pull(owner.offer([1]).ticket, [0])
        assert stalled.wait(30)
        assert eventually(lambda: not owner._agent.store._staging.outbound._owners)
        other.pull(owner.offer([2]).ticket, [1]).result()
        may_go_on.set()
        late.result()
    return into[0]


def test_a_reader_whose_slot_was_refilled_reads_it_again(monkeypatch):
    assert (_read_a_slot_that_was_refilled(monkeypatch) == 1).all()


def test_without_the_slots_own_check_it_gets_anothers_bytes(monkeypatch):
    monkeypatch.setattr(Packer, "_free", lenient(Packer._free))
    assert (_read_a_slot_that_was_refilled(monkeypatch) == 2).all()
