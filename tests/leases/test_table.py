import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_kv.errors import LeaseError
from ascend_kv.leases.table import LeaseTable


class Timeline:
    """Lease "a" has a first term of 60 s, then terms of 10 s, and a cap of 100 s."""

    def __init__(self):
        self.now, self.endings = 0, []
        self.leases = LeaseTable(10, 100, lambda _, ending: self.endings.append(ending), lambda: self.now)
        self.leases.open("a", None, 60)

    def at(self, now):
        self.now = now
        self.leases.expire()
        return self.endings


@pytest.fixture
def time():
    return Timeline()


def test_a_claim_replaces_the_first_term(time):
    time.leases.claim("a", "x")
    assert time.at(9) == []
    assert time.at(10) == ["expired"]


def test_renewals_last_up_to_the_cap(time):
    time.leases.claim("a", "x")
    for now in range(9, 100, 9):
        assert time.at(now) == []
        assert time.leases.renew("a", "x")
    assert time.at(100) == ["expired"]


def test_it_ends_with_its_last_holder(time):
    time.leases.claim("a", "x")
    time.leases.claim("a", "y")
    time.leases.release("a", "x")
    time.leases.discard("a")
    assert time.endings == []
    time.leases.abandon("a", "y")
    assert time.endings == ["released"]


def test_abandoning_restores_the_first_term(time):
    time.leases.claim("a", "x")
    time.leases.abandon("a", "x")
    assert time.at(59) == []
    assert time.at(60) == ["expired"]


@pytest.mark.parametrize(("failed_at", "ends_at"), [(72, 82), (96, 100)])
def test_a_pull_that_fails_late_leaves_a_term_for_another_try_within_the_cap(time, failed_at, ends_at):
    for now in range(0, failed_at, 5):
        time.at(now)
        time.leases.claim("a", "x")
    time.at(failed_at)
    time.leases.abandon("a", "x")
    assert time.at(ends_at - 1) == []
    time.leases.abandon("a", "x")  # a repeat earns nothing
    assert time.at(ends_at) == ["expired"]


def test_only_the_releaser_may_repeat_a_release(time):
    time.leases.claim("a", "x")
    time.leases.release("a", "x")
    time.leases.release("a", "x")
    with pytest.raises(LeaseError, match="spent"):
        time.leases.release("a", "y")


def test_an_overdue_lease_is_over_before_any_sweep(time):
    time.leases.claim("a", "x")
    time.now = 10
    with pytest.raises(LeaseError, match="expired"):
        time.leases.release("a", "x")


def test_a_lease_that_outlives_claims_goes_to_one_reader_after_a_lapse(time):
    time.leases.open("b", None, 50, outlives_claims=True)
    time.leases.claim("b", "x")
    assert (time.at(49), time.leases.holders("b"), time.leases.renew("b", "x")) == ([], {}, False)
    time.leases.claim("b", "y")
    with pytest.raises(LeaseError, match="lapsed"):
        time.leases.release("b", "x")
    assert time.at(58) == []
    time.leases.release("b", "y")
    assert time.endings == ["released"]


def test_a_lease_that_outlives_claims_still_ends_with_its_first_term(time):
    time.leases.open("b", None, 50, outlives_claims=True)
    time.leases.claim("b", "x")
    assert time.at(50) == ["expired"]


def test_abandoning_does_not_prolong_a_lease_that_outlives_claims(time):
    time.leases.open("b", None, 50, outlives_claims=True)
    time.at(49)
    time.leases.claim("b", "x")
    time.leases.abandon("b", "x")
    assert time.at(50) == ["expired"]


_STEPS = st.tuples(
    st.sampled_from(["claim", "renew", "release", "abandon", "discard", "revoke"]),
    st.sampled_from("xy"),
    st.integers(0, 12),
)


@given(st.lists(_STEPS, max_size=30))
def test_in_any_order_it_ends_once_and_confirms_nothing_afterwards(steps):
    time, released_in_time = Timeline(), set()
    for action, holder, delay in steps:
        was_live = not time.at(time.now + delay)
        try:
            getattr(time.leases, action)("a", *([] if action in ("discard", "revoke") else [holder]))
        except LeaseError:
            assert not was_live
            continue
        if action == "release" and was_live:
            released_in_time.add(holder)
        if action in ("claim", "abandon", "release"):
            assert was_live or (action == "release" and holder in released_in_time)
    assert len(time.at(1000)) == 1
