"""The proxy names a lender to P, from what it has routed."""

from ascend_kv.base.net import Address
from ascend_kv.connector import membership
from ascend_kv.vllm_support.connector_config import ConnectorSettings
from tests.support import eventually

from .engines import pausing, waiting
from .proxies import COMPLETE, finish
from .test_skipping import SAYS_SO, take_turn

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


def test_the_p_of_the_last_turn_is_named_beside_its_d(proxy, fleet):
    (old,), _ = sharing(fleet, "P"), fleet("D", beat={"lender": "decoder"})
    take_turn(proxy, history := [], LONG["prompt"])
    (new,) = fleet("P", beat={"lender": "new"})
    proxy.drain(old.address).getresponse()
    take_turn(proxy, history, "Go on")
    assert lenders_named_to(new) == [["decoder", "lender-0"]]


def test_every_rank_of_an_api_server_is_named_while_it_beats(own_proxy, fleet):
    proxy = own_proxy(secret=(secret := "correct horse battery staple"))
    settings = ConnectorSettings(
        proxy_ip="127.0.0.1", proxy_port=proxy.register_port, http_port=1, secret=secret
    )
    (p,) = fleet("P", at=proxy, beat={"lender": "p"})
    fleet("D", at=proxy, beat={"lender": "first", "api_server": "1" * 32})
    second, stranger = (
        membership.announce_lender(settings, name, Address("127.0.0.1", number), str(number) * 32)
        for number, name in enumerate(["second", "of-another-server"], 1)
    )
    take_turn(proxy, history := [], "Hi")

    def named():
        take_turn(proxy, history, "Go on")
        return lenders_named_to(p)[-1]

    assert eventually(lambda: named() == ["first", "second"])
    assert len(proxy.states()) == 2
    second.close()
    assert eventually(lambda: named() == "first")
    stranger.close()


def test_a_d_that_prefills_is_told_the_lender_too(own_proxy, fleet):
    proxy = own_proxy("--skip-prefill", "fallback")
    (old,) = fleet("D", at=proxy, beat=SAYS_SO | {"lender": "old"})
    take_turn(proxy, history := [], "Hi")
    take_turn(proxy, history, "Go on")
    (new,) = fleet("D", at=proxy, beat=SAYS_SO | {"lender": "new"})
    proxy.drain(old.address).getresponse()
    take_turn(proxy, history, "And on")
    assert (lenders_named_to(old), lenders_named_to(new)) == ([None, None], ["old"])


def test_conversations_that_begin_alike_name_each_of_their_ds(proxy, fleet):
    p, *decoders = sharing(fleet, "PDD")
    sessions = ({"X-Session-Id": str(number)} for number in range(100))
    while not all(d.seen for d in decoders):
        take_turn(proxy, history := [], "Tell me a story", next(sessions))
    take_turn(proxy, history, "Go on")
    assert sorted(lenders_named_to(p)[-1]) == ["lender-1", "lender-2"]
    assert [each["lenders"] for each in proxy.instances().values()] == [1, 1, 1]


def test_a_history_that_is_written_anew_names_the_d_that_it_goes_to(proxy, fleet):
    p, _ = sharing(fleet, "PD")
    take_turn(proxy, history := [], [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])
    history[0]["content"] = "Hi"
    take_turn(proxy, history, "Go on")
    assert lenders_named_to(p) == [None, "lender-1"]


def test_an_answer_that_its_client_stopped_is_borrowed(proxy, fleet):
    p, d = sharing(fleet, "PD")
    d.script = [pausing(2)]
    client = proxy.send(COMPLETE, {"prompt": "Once upon a time " * 8, "stream": True})
    stream = client.getresponse()
    assert stream.readline().startswith(b"data: ")
    stream.close()
    client.close()
    assert eventually(lambda: not proxy.instances()[d.address]["requests"])
    proxy.fetch(COMPLETE, {"prompt": "Once upon a time " * 8 + "there was"})
    assert lenders_named_to(p) == [None, "lender-1"]
