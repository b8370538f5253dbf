"""The real chooser over simulated engines, on conversations that are made up here."""

import random
from itertools import count

import pytest

from ascend_kv.proxy.routing import choose_prefiller
from ascend_kv.tools.bench.trace import TOKENS_PER_HASH, Prompt
from benchmarks.routing import round_robin, simulate, with_a_hot_prefix

CACHE_TOKENS = 1 << 20


@pytest.fixture(scope="module")
def requests():
    chance, blocks, conversations, made = random.Random(0), count(1), [], []
    for number in range(1000):
        if number < 20 or chance.random() < 0.4:
            conversations.append([0])
        conversation = chance.choice(conversations[-60:]) if len(conversations[-1]) > 1 else conversations[-1]
        conversation += [next(blocks) for _ in range(chance.randint(1, 8))]
        made.append(Prompt(len(conversation) * TOKENS_PER_HASH, tuple(conversation), 300 * number))
    return made


def test_it_recomputes_little_more_than_one_shared_cache(requests):
    ours, turns = (simulate(requests, choose, CACHE_TOKENS) for choose in (choose_prefiller, round_robin()))
    assert ours.recomputed < 1.05 < 1.5 < turns.recomputed
    assert max(ours.most_tokens, ours.most_requests) < 1.25


@pytest.mark.parametrize(("change", "joins_at"), [(with_a_hot_prefix, 0), (list, 500)], ids=["hot", "joins"])
def test_the_balance_holds(requests, change, joins_at):
    ours = simulate(change(requests), choose_prefiller, CACHE_TOKENS, joins_at)
    assert max(ours.most_tokens, ours.most_requests) < 1.25
