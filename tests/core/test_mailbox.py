"""What the pipe's tests do not reach: lost answers, forks, and the memory that tensors land in."""

import os

import pytest
import torch

from ascend_kv.base.settings import Settings
from ascend_kv.core.buffers import Buffers
from ascend_kv.core.gaps import Gap
from ascend_kv.core.mailbox import Mailbox, Peek, Waiting
from ascend_kv.core.store import Store
from ascend_kv.errors import ClosedError, LeaseError
from tests.support import Hosted, eventually

MIB = 1 << 20


class Box(Hosted):
    def __init__(self, expiry_s=60):
        self.mailbox = Mailbox(Settings(), MIB, expiry_s)
        self.address = self.mailbox.endpoint.address

    def get(self):
        return self.mailbox.get(lambda: self.address, None, 10).tolist()

    def put_here_and_in_a_fork(self):
        self.mailbox.put(torch.tensor([1]))
        go, tell = os.pipe()
        if not (child := os.fork()):
            try:
                os.read(go, 1)
                self.mailbox.put(torch.tensor([-1]))
            except ClosedError as error:
                os._exit("forked" not in str(error))
            finally:
                os._exit(1)
        self.mailbox.put(torch.tensor([2]))  # into the page that the child takes for free
        os.write(tell, b"!")
        return os.waitpid(child, 0)[1]


def test_a_forked_child_cannot_overwrite_its_parents_tensors(spawn):
    box = spawn(Box)
    assert box.put_here_and_in_a_fork() == 0
    assert [box.get(), box.get()] == [[1], [2]]


def test_a_gap_is_reported_once_even_if_an_answer_was_lost():
    box = Box(expiry_s=0.05)
    box.mailbox.put(torch.tensor([1]))
    assert eventually(lambda: not len(box.mailbox))
    box.mailbox._expiry_s = 60
    box.mailbox.put(torch.tensor([2]))
    assert box.mailbox.endpoint.call(box.address, Peek(None), Waiting | Gap).result().count == 1
    with pytest.raises(LeaseError, match="1 tensors expired"):
        box.get()
    assert box.get() == [2]
    box.mailbox.close()


def test_a_key_is_free_as_soon_as_it_has_been_read(monkeypatch):
    monkeypatch.setattr(Store, "listen", lambda *_: None)  # so the sender has not heard of any release
    box = Box()
    for number in range(20):
        box.mailbox.put(torch.tensor([number]), "key")
        assert box.mailbox.get(lambda: box.address, "key", 10).item() == number
    assert not len(box.mailbox)
    box.mailbox.close()


def test_a_buffer_is_reused_only_once_its_last_view_has_gone():
    buffers = Buffers()
    first = buffers.empty(5 * MIB).fill_(1)
    address, view = first.data_ptr(), first.view(torch.int16)[7:].numpy()
    del first
    second = buffers.empty(5 * MIB).fill_(2)
    assert (view == 0x0101).all()
    del view
    third = buffers.empty(6 * MIB)
    assert (third.data_ptr(), len(third), third[-MIB - 1], second[0]) == (address, 6 * MIB, 1, 2)
    assert address % 64 == 0


@pytest.mark.parametrize("ending", ["drop_spares", "close", "another size"])
def test_spares_do_not_stay(ending):
    buffers = Buffers()
    buffers.empty(5 * MIB)
    assert len(buffers._spares) == 1
    kept = buffers.empty(9 * MIB) if ending == "another size" else getattr(buffers, ending)()
    assert not buffers._spares
    del kept
