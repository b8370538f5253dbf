"""How prefixes and lenders are named, and the index of what an engine can lend."""

from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from ascend_kv.base.net import Address
from ascend_kv.connector.borrower import Terms
from ascend_kv.connector.loans import Loan
from ascend_kv.connector.media import MediaHasher
from ascend_kv.connector.prefix_index import Entry, PrefixIndex
from ascend_kv.connector.prefixes import STEP, Prefixes
from ascend_kv.connector.provenance import ProvenanceTracker
from ascend_kv.discovery import lenders
from ascend_kv.errors import TicketError
from ascend_kv.sharding.spec import EngineSpec, Group, Identity, SharingRules
from ascend_kv.vllm_support.weight_version import Version

TOKENS = list(range(3 * STEP + 5))
AT = STEP + 3  # where a prompt has its image, or an edit

PROMPTS = st.text("ab", min_size=1, max_size=3)  # a letter stands for STEP tokens
BLOCKS = st.integers(1, 6)
CHANGES = st.lists(st.tuples(PROMPTS, st.lists(BLOCKS, min_size=3, max_size=3)) | BLOCKS | st.none())


def chain_of(prompt):
    return [prompt[:length].encode() for length in range(len(prompt) + 1)]


def longest_in(plain, prompt, stride):
    """The tokens and blocks of the longest match in a dict of blocks by prefix."""
    found, blocks = None, []
    for length, key in enumerate(chain_of(prompt)[1:], 1):
        if key in plain:
            blocks = blocks + plain[key] if stride else plain[key]
            found = length * STEP, [blocks]
        elif stride:
            break
    return found


@pytest.mark.parametrize("stride", [STEP, None])
@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@example(changes=[("aba", [1, 2, 3]), 2, ("ab", [4, 5, 6]), 1])
@given(changes=CHANGES)
def test_the_index_agrees_with_a_dict(stride, changes):
    index, plain, prompts = PrefixIndex(stride), {}, set()
    for change in changes:
        match change:
            case (prompt, blocks):
                prompts |= {prompt, prompt + "a"}
                for length in range(1 if stride else len(prompt), len(prompt) + 1):
                    key = chain_of(prompt)[length]
                    plain[key] = blocks[length - 1 if stride else 0 : length]
                    index.add(key, Entry(length * STEP, length * STEP, key, [plain[key]], 0))
            case None:
                index.clear()
                plain = {}
            case block:
                index.forget(block)
                plain = {key: blocks for key, blocks in plain.items() if block not in blocks}
        assert set(filter(index.__contains__, range(7))) == set().union(*plain.values())
        for prompt in prompts:
            for at_most in STEP, 3 * STEP - 1, 4 * STEP:
                entry = index.longest(chain_of(prompt), at_most)
                expected = longest_in(plain, prompt[: at_most // STEP], stride)
                assert (entry and (entry.tokens, entry.tables)) == expected


def prefixes_of(
    tokens=TOKENS, image="1" * 64, offset=AT, sound="3" * 64, adapter="one", salt="one", version="one"
):
    loras = SimpleNamespace(refresh=lambda _: None, digest=lambda _: adapter)
    provenance = ProvenanceTracker({}, [], loras, MediaHasher())
    provenance.weights.on_reports({Version(version)})
    request = type("Request", (), {"lora_request": "a name", "cache_salt": salt, "prompt_embeds": None})
    position = SimpleNamespace(offset=offset)  # which a video shares with its sound
    request.mm_features = [SimpleNamespace(identifier=each, mm_position=position) for each in (sound, image)]
    provenance.on_new_request(request)
    return Prefixes.of(request, tokens, provenance)


@pytest.mark.parametrize(
    ("change", "first_changed"),
    [
        ({"tokens": [*TOKENS[:AT], 999, *TOKENS[AT + 1 :]]}, AT + 1),
        ({"image": "2" * 64}, AT + 1),
        ({"sound": "2" * 64}, AT + 1),
        ({"offset": AT + 1}, AT + 1),
        ({"adapter": "another"}, 0),
        ({"salt": "another"}, 0),
        ({"salt": None}, 0),
        ({"version": "another"}, 0),
        ({}, len(TOKENS) + 1),
    ],
)
def test_a_digest_changes_with_all_that_the_kv_depends_on_and_nothing_later(change, first_changed):
    ours, theirs, lengths = prefixes_of(), prefixes_of(**change), range(len(TOKENS) + 1)
    assert [n for n in lengths if ours.digest(n) != theirs.digest(n)] == list(lengths[first_changed:])


def test_a_prefix_ends_where_its_content_is_unknown():
    assert (len(prefixes_of(image="a client's uuid")), len(prefixes_of(adapter=None))) == (AT, 0)


def test_with_a_secret_a_lenders_name_must_be_signed():
    address = Address("127.0.0.1", 4000)
    for secret in b"", b"ours":
        assert lenders.addresses_in(lenders.name_of(address, secret), secret) == [address]
    signed = lenders.name_of(address, b"ours")
    for name in str(address), lenders.name_of(address, b"theirs"), signed.replace(":4000", ":4001"):
        with pytest.raises(TicketError, match="forged lender"):
            lenders.addresses_in([signed, name], b"ours")
    with pytest.raises(TicketError, match="malformed lender"):
        lenders.addresses_in(["?"], b"ours")
    with pytest.raises(TicketError, match="513 lenders are named"):
        lenders.addresses_in([signed] * 513, b"ours")


@pytest.mark.parametrize(
    ("kind", "cacheable", "needs_whole_blocks", "is_cacheable_only", "allowed"),
    [
        ("state", (0, 1), False, False, [1152, 1536]),
        ("state", (0, 1), True, False, [1536]),  # the scheduler would never find a chunk to run
        ("circular", (0,), False, True, [1152, 1536]),
        ("circular", (), False, True, []),
        ("window", (0,), False, True, [1536]),
        ("window", (0,), False, False, [1152, 1536]),
    ],
)
def test_an_engine_borrows_only_where_it_can_resume(
    kind, cacheable, needs_whole_blocks, is_cacheable_only, allowed
):
    engine = EngineSpec(Identity(), (Group("all", 768), Group(kind, 768)), {})
    terms = Terms(
        1, Address("127.0.0.1", 1), engine, SharingRules(3, False, False, needs_whole_blocks, cacheable, True)
    )
    assert [n for n in (1152, 1536) if terms.allow(Loan(None, n, n, is_cacheable_only))] == allowed
