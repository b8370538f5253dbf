import os
from contextlib import closing

import torch

from ascend_kv import Node
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.leases import messages
from ascend_kv.leases.client import LeaseClient
from ascend_kv.leases.ticket import Ticket


def test_a_book_tells_who_holds_what_without_giving_a_ticket_away():
    with Node([torch.zeros(8, 4)], lease_s=60) as node, closing(Caller(Settings())) as caller:
        claimed, unclaimed = (Ticket.parse(node.offer(blocks).ticket, b"") for blocks in ([1, 2, 3], [4]))
        LeaseClient(caller).claim(claimed).result()
        leases = caller.call(claimed.address, messages.ListLeases(), list[messages.LeaseState]).result()
        (reader,) = caller.call(claimed.address, messages.ListReaders(), list[messages.Reader]).result()

    assert [(lease.state, lease.blocks) for lease in leases] == [("claimed", 3), ("unclaimed", 1)]
    assert [[holder.name for holder in lease.holders] for lease in leases] == [[reader.name], []]
    assert all(0 < lease.left_s <= 60 and lease.label not in claimed.id + unclaimed.id for lease in leases)
    assert reader.claims == 1
    assert reader.name.endswith(f"pid {os.getpid()}")
