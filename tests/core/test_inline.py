"""Readers of release 0.1.0 ask for a tiny pull in one message."""

from contextlib import closing

import pytest
import torch

from ascend_kv import Node
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.errors import CapacityError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket


def test_the_request_can_be_repeated_and_takes_no_large_lease():
    cache = torch.rand(8, 1024)
    with Node([cache]) as node, closing(Caller(Settings())) as caller:

        def take(blocks, holder):
            ticket = Ticket.parse(node.offer(blocks).ticket, b"")
            request = messages.Take(ticket.boot, ticket.id, holder * 32, count=len(blocks))
            return [caller.call(ticket.address, request, bytes).result() for _ in range(2)]

        assert take([5], "a") == [cache[5].numpy().tobytes()] * 2
        with pytest.raises(CapacityError):
            take(range(5), "b")
