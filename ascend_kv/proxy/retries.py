"""Decides whether a failed attempt is repeated, and whose fault it was."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from ascend_kv.proxy import metrics
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.dispatch import NEEDS_PREFILL, Assignment, Dispatch
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.metrics import Cause
from ascend_kv.proxy.registry import InstanceRegistry
from ascend_kv.proxy.replies import ReplyError

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 4
_MAX_REFUSALS = 64  # counted apart from attempts, because all the ranks of a data parallel group die together
_NO_SKIPPING_S = 60.0
_MAX_UNANSWERED = 3


@dataclass(eq=False)
class AttemptError(Exception):
    """A failed attempt: where and why, and the reply if there is no other."""

    assignment: Assignment
    cause: Cause
    problem: str
    reply: ReplyError

    @property
    def instance(self) -> Instance:
        return self.assignment.instance

    @property
    def is_rejection(self) -> bool:
        return self.reply.code < 500 and self.reply.code != 429

    @property
    def may_lack_kv(self) -> bool:
        """Whether D may have failed for a miss or a failed load. vLLM answers either with a bare 500."""
        return self.instance.role == "D" and self.reply.code == 500


class Retries:
    """The failures of one prompt. An instance is rested for one only once a peer has served the prompt."""

    def __init__(self, registry: InstanceRegistry, dispatch: Dispatch, body: Body) -> None:
        self._registry = registry
        self._dispatch = dispatch
        self._body = body
        self._attempts = self._refusals = self._rejections = 0
        self._unsettled: list[tuple[AttemptError, Instance | None]] = []  # each with the P that it relied on
        self._unable: list[Instance] = []  # the Ds that failed it without a prefill
        self._trusted_rejection: ReplyError | None = None

    def note_failure(self, failure: AttemptError, prefill: Assignment | None) -> bool:
        """Returns whether to try again. There is no `prefill` if it was skipped."""
        instance, dispatch, p = failure.instance, self._dispatch, prefill.instance if prefill else None
        is_ours = failure.cause != "status" and self._registry.stalls.has_stalled_since(
            failure.assignment.sent_at
        )
        is_second_try, dispatch.same_decoder = dispatch.same_decoder is instance, None
        if not is_ours:
            self._count(failure)
        if failure.cause == "refused" or (is_ours and failure.cause == "broken"):
            if not is_ours:
                instance.note_health(failure.problem)
                dispatch.tried.add(instance)
            self._refusals += 1
            return self._refusals < _MAX_REFUSALS
        dispatch.tried.add(instance)
        self._attempts += 1
        if failure.is_rejection:
            may_retry = self._note_rejection(failure)
        elif (
            failure.may_lack_kv
            and not instance.prefills
            and not (is_second_try or failure.assignment.is_probe)
        ):
            may_retry = self._note_possible_miss(failure, p)
        else:
            may_retry = self._note_error(failure, p)
        return may_retry and self._attempts < _MAX_ATTEMPTS

    def note_served(self, assignment: Assignment) -> None:
        """Takes an instance's first output, and rests the peers that failed the same prompt."""
        served = assignment.instance
        served.metrics.attempts["served"].inc()
        served.metrics.seconds.observe(time.monotonic() - assignment.sent_at)
        served.rest.note_served(assignment.sent_at)
        for failure, p in self._unsettled:
            if not _are_peers(failure.instance, served):
                continue
            blame = partial(_rest_unless_p_died, failure, p)
            if p and p.probe:  # a quick peer can be done before that says whether P is alive
                p.probe.add_done_callback(blame)
            else:
                blame()
        for d in self._unable if served.role == "D" else ():
            d.skips_prefill_at = time.monotonic() + _NO_SKIPPING_S

    def note_unanswered(self, assignment: Assignment) -> None:
        """Takes a stream that was cut, or a request whose client left before any output.

        No peer can be given either. So it takes several in a row, while a peer has answered others.
        """
        instance, rest = assignment.instance, assignment.instance.rest
        rest.note_unanswered(assignment.sent_at)
        if rest.unanswered >= _MAX_UNANSWERED and any(
            _are_peers(instance, peer) and peer.rest.answered_at > rest.unanswered_since
            for peer in self._registry
        ):
            _rest(assignment, f"it left {rest.unanswered} requests in a row unanswered")

    def give_up(self, last: AttemptError) -> ReplyError:
        """Gives the reply for the client."""
        if last.is_rejection:
            for failure, _ in self._unsettled:
                if failure.reply.code == last.reply.code:
                    failure.instance.rest.acquit()
        if last.may_lack_kv and not last.instance.prefills and self._body.needs_prefill:
            problem = "the one that was asked answered 500, as it does if it must not"
            return ReplyError.from_message(400, NEEDS_PREFILL.format(problem))
        return (last.is_rejection and self._trusted_rejection) or last.reply

    def _count(self, failure: AttemptError) -> None:
        failure.instance.metrics.attempts["rejected" if failure.is_rejection else failure.cause].inc()
        if not failure.is_rejection:
            metrics.failures.labels(failure.instance.role, failure.cause).inc()

    def _note_rejection(self, failure: AttemptError) -> bool:
        """A 4xx may be the engine's fault: it lacks the model, say, or has another key. A peer can tell."""
        rest = failure.instance.rest
        is_trusted = rest.is_trusted
        if is_trusted:
            self._trusted_rejection = failure.reply
        self._rejections += 1
        listed, model = failure.instance.models, self._body.model
        if not (listed and model and model not in listed):  # or it never claimed to have that adapter
            rest.suspect()
            self._unsettled.append((failure, None))
        return not (is_trusted and self._rejections > 1) and self._dispatch.has_untried(failure.instance)

    def _note_possible_miss(self, failure: AttemptError, p: Instance | None) -> bool:
        """A D that does not prefill is at fault only if it also fails with a new ticket."""
        d, dispatch = failure.instance, self._dispatch
        if self._body.needs_prefill:
            return dispatch.has_untried(d)
        if not p:
            self._unable.append(d)
            return dispatch.has_untried(d) or bool(self._registry.live("P", self._body.model))
        if not d.rest.is_suspect or not dispatch.has_untried(d):  # or another request is finding out
            dispatch.same_decoder = d
        d.rest.suspect()
        dispatch.tried.add(p)
        return True

    def _note_error(self, failure: AttemptError, p: Instance | None) -> bool:
        instance, dispatch = failure.instance, self._dispatch
        instance.rest.suspect()
        self._registry.probe(instance)
        supplier = p if failure.may_lack_kv else None
        self._unsettled.append((failure, supplier))
        if supplier:  # it may have died, or be cut off from this D
            self._registry.probe(supplier)
            dispatch.tried.add(supplier)
        if failure.cause == "broken":  # perhaps only an idle connection had been closed
            return True
        return any(map(dispatch.has_untried, filter(None, (instance, supplier))))


def _are_peers(one: Instance, other: Instance) -> bool:
    return one is not other and one.role == other.role and one.shares_model_with(other)


def _rest_unless_p_died(failure: AttemptError, p: Instance | None, _: object = None) -> None:
    if not (p and p.is_up is False):
        _rest(failure.assignment, f"a peer served where {failure.problem}")


def _rest(failed: Assignment, reason: str) -> None:
    if seconds := failed.instance.rest.begin(failed.sent_at):
        failed.instance.metrics.rests.inc()
        log.warning("%s rests for %g s, since %s", failed.instance, seconds, reason)
