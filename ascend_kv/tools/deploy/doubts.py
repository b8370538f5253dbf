"""Finds what is valid in a topology, but probably not what its writer meant."""

import re
from collections.abc import Iterator
from typing import Any

from ascend_kv.tools.deploy import limits
from ascend_kv.tools.deploy.source import FieldError, Location
from ascend_kv.tools.deploy.topology import Side, Topology

_FOR_A_SHELL = re.compile(r"\$[{(A-Za-z_]|(^|:)~(/|$)")
_SLIPS = {
    r",$": "a comma at its end",
    r"\w# ": "a # with no space before it, which starts no comment",
    r"^[\u201c\u2018]": "curly quotes",
    r" --[a-z]": "what looks like a flag",
    r"(^|:)/[^:]*, */": "a comma between folders",
}
_FIELDS = Side.model_fields.keys() | Topology.model_fields.keys()


def find(topology: Topology, as_typed: dict[str, Any]) -> Iterator[FieldError]:
    yield from _check_text(("model",), topology.model)
    for key, value in topology.connector.items():
        yield from _check_text(("connector", key), value)
    for at, connector in topology.located_connectors():
        for key, value in connector.kv_connector_extra_config.items():
            yield from _check_text((*at, "kv_connector_extra_config", key), str(value))
    yield from limits.doubts(topology)
    yield from _check_section((), topology)
    for name, side in topology.sides.items():
        yield from _check_section((name,), side)
        for size in ("instances", "dp", "tp", "pp", "pcp", "dcp"):
            if (as_typed.get(name) or {}).get(size, 1) in (None, ""):
                yield FieldError((name, size), "this is blank, so it is 1")


def _check_section(at: Location, section: Topology | Side) -> Iterator[FieldError]:
    for flag, words in section.args.items():
        yield from _check_text((*at, "args", flag), "" if isinstance(words, bool) else " ".join(words))
    if "nnodes" in section.args:
        yield FieldError(
            (*at, "args", "nnodes"), "deploy starts each engine on one host, with no further nodes"
        )
    for name, value in section.env.items():
        yield from _check_text((*at, "env", name), value)
    for name, folders in section.prepend_path.items():
        yield from _check_text((*at, "prepend_path", name), ":".join(folders))
    for field, names in ("args", section.args), ("env", section.env):
        for name in sorted(_FIELDS & names.keys()):
            yield FieldError((*at, field, name), f"this is passed on in {field}; is it indented too far?")


def _check_text(at: Location, text: str) -> Iterator[FieldError]:
    if found := _FOR_A_SHELL.search(text):
        is_extension = "env" in at[:2] and re.search(rf"\$\{{?{at[-1]}\b", text)
        remedy = (
            "to extend the variable, use prepend_path" if is_extension else "write out what it stands for"
        )
        yield FieldError(
            at, f"values stay text, so {'$' if '$' in found[0] else '~'} is not expanded; {remedy}"
        )
    for slip in (meaning for pattern, meaning in _SLIPS.items() if re.search(pattern, text)):
        yield FieldError(at, f"the value is passed on whole, with {slip}")
