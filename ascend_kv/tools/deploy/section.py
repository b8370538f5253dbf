"""The base of the topology file's sections, and their validation errors in the file's own terms."""

import difflib
from typing import Any, get_args

from pydantic import ConfigDict, model_validator

from ascend_kv.base.config import Config
from ascend_kv.tools.deploy.source import FieldError, Location

_MAY_HOLD_A_SECRET = {"secret", "secret_env"}


class Section(Config):
    """A mapping in the file. Unknown fields are refused, and blank ones take their defaults."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())  # older pydantic warns of model_claim

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, "")}


def to_field_error(root: type[Section], error: Any) -> FieldError:
    """Rewords one of the errors that pydantic gave for `root`."""
    # Past a key's or a union's marker, pydantic's location is no longer the file's.
    location: Location = error["loc"]
    location = location[: next((at for at, part in enumerate(location) if _is_marker(part)), None)]
    if error["type"] == "missing":
        return FieldError(location, "this field is required")
    if error["type"] == "extra_forbidden":
        return unknown_field(location, set(_section_at(root, location[:-1]).model_fields))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] in ("model_type", "dict_type"):
        message = "expected fields of the form `name: value`"
    elif error["type"] == "list_type" and location[-1] == "other_connectors":
        message = "expected a list; start each connector with `- kv_connector:`"
    elif error["type"] == "string_type":
        message = "expected text; put it in quotes"
    elif error["type"] == "list_type" and location[-1] == "tolerations":
        message = "expected a list; start each toleration with `- key:`"
    is_shown = isinstance(error["input"], str) and not {"[key]", *_MAY_HOLD_A_SECRET} & set(error["loc"])
    return FieldError(location, f"bad value {error['input']!r}: {message}" if is_shown else message)


def _is_marker(part: str | int) -> bool:
    return isinstance(part, str) and (part == "bool" or part.startswith(("[key]", "list[")))


def unknown_field(location: Location, known: set[str]) -> FieldError:
    nearest = difflib.get_close_matches(str(location[-1]).lower(), known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(sorted(known))}"
    return FieldError(location, f"unknown field; {hint}")


def _section_at(section: type[Section], location: Location) -> type[Section]:
    parts = iter(location)
    for name in parts:
        section = section.model_fields[str(name)].annotation  # type: ignore[assignment]
        if items := get_args(section):  # a list or a map of sections, and next comes an index or a key
            section = items[-1]
            next(parts)
    return section
