"""Recognises a later turn of a conversation: a prompt that begins with the whole of an earlier one."""

from collections import OrderedDict
from typing import Any, NamedTuple

from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.routing import Prompt

_MAX_TURNS = 1 << 16
_MAX_DECODERS = 8  # of one turn
_MAX_LENGTHS = 128  # of the prompts that end after one prefix. Each costs a hash to look for


class Turn(NamedTuple):
    """A request that has been answered."""

    decoders: list[Instance]  # the latest first; many conversations may begin alike
    size: int  # of its prompt and its answer, which the next prompt probably begins with


class Conversations:
    """The latest turns.

    A prompt's prefixes are hashed only at fixed offsets, which cannot tell two short conversations apart.
    So each turn is also filed by its exact length, under the last such prefix that it has.
    """

    def __init__(self) -> None:
        self._lengths: OrderedDict[int, OrderedDict[int, None]] = OrderedDict()
        self._turns: OrderedDict[int, Turn] = OrderedDict()

    def add(self, prompt: Prompt, decoder: Instance, answer_size: int) -> None:
        count, length = len(prompt.prefixes), len(prompt.text)
        prefix = prompt.prefix(count)
        lengths = self._lengths.get(prefix, OrderedDict())
        _put(lengths, length, None, _MAX_LENGTHS)
        _put(self._lengths, prefix, lengths, _MAX_TURNS)
        key = prompt.digest(count, length)
        earlier = [d for d in self._turns[key].decoders if d is not decoder] if key in self._turns else []
        turn = Turn([decoder, *earlier][:_MAX_DECODERS], prompt.size + answer_size)
        _put(self._turns, key, turn, _MAX_TURNS)

    def last_turn(self, prompt: Prompt) -> Turn | None:
        for count in range(len(prompt.prefixes), -1, -1):
            for length in sorted(self._lengths.get(prompt.prefix(count), ()), reverse=True):
                if length < len(prompt.text) and (turn := self._turns.get(prompt.digest(count, length))):
                    return turn
        return None


def _put(recent: OrderedDict[int, Any], key: int, value: object, limit: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
