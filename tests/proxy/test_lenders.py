"""The proxy names a lender to P, from what it has routed."""

from tests.support import eventually

from .engines import waiting
from .proxies import COMPLETE, finish
from .test_skipping import take_turn

LONG = {"prompt": "a" * 9000}


def sharing(fleet, roles):
    return [fleet(role, beat={"lender": f"lender-{number}"})[0] for number, role in enumerate(roles)]


def lenders_named_to(p):
    return [body["kv_transfer_params"].get("lender") for _, body in p.seen]


def test_a_later_turn_is_borrowed_from_the_d_that_answered(proxy, fleet):
    p, *_ = sharing(fleet, "PDD")
    histories = [[], []]
    for text in "Hi", "Go on":
        for number, history in enumerate(histories):
            take_turn(proxy, history, f"{text} {number}")
    assert lenders_named_to(p) == [None, None, "lender-1", "lender-2"]


def test_only_engines_that_announce_it_lend_or_borrow(proxy, fleet):
    (p,), (d,) = sharing(fleet, "P"), fleet("D")
    take_turn(proxy, history := [], "Hi")
    take_turn(proxy, history, "Go on")
    for each in p, d:
        proxy.drain(each.address).getresponse()
    (plain,), _ = fleet("P"), sharing(fleet, "D")
    take_turn(proxy, history := [], "Hello")
    take_turn(proxy, history, "Go on")
    assert lenders_named_to(p) == lenders_named_to(plain) == [None, None]


def test_a_borrow_is_weighed_against_a_queue(proxy, fleet):
    first, second = sharing(fleet, "PP")
    fleet("D")
    assert [proxy.fetch(COMPLETE, LONG)[0] for _ in range(2)] == [200] * 2
    assert (lenders_named_to(first), second.seen) == ([None, None], [])

    first.default = waiting
    queued = proxy.send(COMPLETE, {"prompt": LONG["prompt"] + "b" * 30_000})
    assert eventually(lambda: len(first.seen) == 3)
    assert proxy.fetch(COMPLETE, LONG)[0] == 200
    assert lenders_named_to(second) == ["lender-0"]
    first.gate.set()
    finish(queued)


def test_a_p_that_drains_lends_to_its_successor_and_one_that_left_does_not(proxy, fleet):
    (old,), _ = sharing(fleet, "P"), fleet("D")
    for prompt in LONG, {"prompt": "b" * 9000}:
        proxy.fetch(COMPLETE, prompt)
    (new,) = fleet("P", beat={"lender": "new"})
    proxy.drain(old.address).getresponse()
    proxy.fetch(COMPLETE, LONG)
    old.say_goodbye()
    assert eventually(lambda: old.address not in proxy.states())
    proxy.fetch(COMPLETE, {"prompt": "b" * 9000})
    assert lenders_named_to(new) == ["lender-0", None]
