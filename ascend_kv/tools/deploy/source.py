"""Reads a YAML file as plain text values, and records the line of each.

YAML's own typing is not used: it would make 8 and "8" differ, 0.10 a 0.1, and 010 an 8.
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ascend_kv.errors import ConfigError

log = logging.getLogger(__name__)

Location = tuple[str | int, ...]

_MAX_VALUES = 100_000  # aliases can multiply a small file
# A tab is eight columns wide. The space comes first because a backslash in quotes consumes one character.
_WIDE_TAB = " \t      "


class FieldError(ValueError):
    """An error in the value at `location`. `Source.explain` adds its line."""

    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


@dataclass(frozen=True)
class Source:
    """A parsed YAML file: its values, and their line numbers for error messages."""

    path: Path
    values: Any
    lines: dict[Location, int]

    def explain(self, *errors: FieldError) -> ConfigError:
        return ConfigError("\n".join(self._describe(errors)))

    def warn(self, *doubts: FieldError) -> None:
        for message in self._describe(doubts):
            log.warning("%s", message)

    def _describe(self, errors: tuple[FieldError, ...]) -> list[str]:
        ordered = sorted(errors, key=lambda error: self._line(error.location))
        rows = (f"{self.path}:{self._line(each.location)}: {_name(each.location)}{each}" for each in ordered)
        return list(dict.fromkeys(rows))  # both sides may object to one shared field

    def _line(self, location: Location) -> int:
        """Returns a field's line, or its nearest parent's if the field is missing."""
        while location not in self.lines:
            location = location[:-1]
        return self.lines[location]


class _Loader(yaml.SafeLoader):
    """A loader that takes tabs for spaces, where PyYAML would refuse them, but keeps those inside a value."""

    def peek(self, index: int = 0) -> Any:
        # The scanner finds the structure with `peek`, and copies a value's text without it.
        return super().peek(index).replace("\t", " ")


def read(path: Path) -> Source:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    source = _parse(path, text.replace("\t", _WIDE_TAB))
    _warn_of_surprises(path, text)
    return source


def _warn_of_surprises(path: Path, text: str) -> None:
    """Warns where YAML reads a file otherwise than it looks."""
    for token in yaml.scan(text.replace("\t", _WIDE_TAB), _Loader):
        if isinstance(token, yaml.TagToken) and token.value[0] != "!!":
            message = "%s:%d: YAML drops a word that starts with !, as a tag; put the value in quotes"
            log.warning(message, path, token.start_mark.line + 1)
        elif (
            isinstance(token, yaml.ScalarToken)
            and token.plain
            and token.end_mark.line > token.start_mark.line
        ):
            message = "%s:%d: YAML joins this line to the one above, as the value %r"
            log.warning(message, path, token.start_mark.line + 2, " ".join(token.value.split()))
    if (tab := _first_indented_by("\t", text)) and (space := _first_indented_by(" ", text)):
        message = "%s:%d: this tab counts as 8 spaces, and line %d is indented by spaces; check the nesting"
        log.warning(message, path, tab, space)


def _first_indented_by(character: str, text: str) -> int | None:
    found = re.search(rf"^{character}[ \t]*[^\s#]", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else None


def _parse(path: Path, text: str) -> Source:
    lines: dict[Location, int] = {(): 1}
    try:
        root = yaml.compose(text, _Loader)
        return Source(path, root and _plain(root, (), lines), lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f", {error.context} on line {error.context_mark.line + 1}" if error.context_mark else ""
        if tabs := [number for number, row in enumerate(text.split("\n")[:line], 1) if "\t" in row]:
            context += f"; the tab on line {tabs[-1]} counts as 8 spaces"
        raise ConfigError(f"{path}:{line}: not valid YAML: {error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: a control character; save the file as plain UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path}: it nests too deeply, or an alias contains itself") from None
    except FieldError as error:
        raise Source(path, None, lines).explain(error) from None


def _plain(node: yaml.Node, at: Location, lines: dict[Location, int]) -> Any:
    lines.setdefault(at, node.start_mark.line + 1)
    if len(lines) > _MAX_VALUES:
        raise FieldError((), f"the file has more than {_MAX_VALUES:,} values")
    if isinstance(node, yaml.MappingNode):
        return _plain_mapping(node, at, lines)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*at, index), lines) for index, item in enumerate(node.value)]
    return None if node.tag.endswith(":null") else _text(node)


def _plain_mapping(node: yaml.MappingNode, at: Location, lines: dict[Location, int]) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise FieldError(at, "a key must be plain text")
        here = (*at, _text(key))
        earlier, lines[here] = lines.get(here), key.start_mark.line + 1
        if earlier:
            raise FieldError(here, f"given twice, first on line {earlier}")
        if _lacks_colon(key, value):
            raise FieldError(
                here, "expected `name: value`, with a space after the colon; quote a value with commas"
            )
        own[_text(key)] = _plain(value, here, lines)
    merged = own.pop("<<", [])
    for parent in merged if isinstance(merged, list) else [merged]:
        if not isinstance(parent, dict):
            raise FieldError((*at, "<<"), "only a mapping can be merged")
        own = parent | own
    return own


def _lacks_colon(key: yaml.Node, value: yaml.Node) -> bool:
    """Whether a key stands alone, as YAML reads `{tp:8}`, `{tp 8}` and the 6 of `{devices: 4,6}`."""
    between = (key.end_mark.buffer or "")[key.end_mark.pointer : value.start_mark.pointer]
    is_blank = value.value == "" and value.start_mark.pointer >= key.end_mark.pointer
    return is_blank and not between.lstrip().startswith(":")


def _text(node: yaml.Node) -> str:
    return str(node.value).replace(_WIDE_TAB, "\t")


def _name(location: Location) -> str:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return name and f"{name[1:] if name[0] == '.' else name}: "
