"""Reads an engine's outputs, and finds prompts whose answers two engines can be held to."""

from collections.abc import Callable
from typing import Any

_LAST_TOKENS = range(3, 300)


def margin_of(output: Any) -> float | None:
    """The least lead, in log-probability, of any step's winner. It takes `logprobs=2`."""
    steps = [sorted(each.logprob for each in step.values()) for step in output.outputs[0].logprobs or ()]
    return min((step[-1] - step[-2] for step in steps if step[1:]), default=None)


def clear_case(
    generate: Callable[..., dict[str, Any]], stem: list[int], tokens: int, margin: float
) -> tuple[list[int], list[int]]:
    """A prompt of `stem` and one more token, with its greedy answer.

    The token is chosen so that each step's winner leads by `margin`. Another engine rounds differently,
    and must not be blamed for breaking a near tie the other way.
    """
    for last in _LAST_TOKENS:
        answer = generate([*stem, last], max_tokens=tokens, logprobs=2)
        if answer["margin"] > margin:
            return [*stem, last], answer["tokens"]
    raise AssertionError("every answer has a near tie")
