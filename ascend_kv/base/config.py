"""Reading settings as people type them."""

import difflib
import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ascend_kv.errors import ConfigError

log = logging.getLogger(__name__)


def _fold_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _split_commas(value: object) -> object:
    items = value.strip("[]").split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return items
    stripped = [item.strip(" \t\r\n'\"") if isinstance(item, str) else item for item in items]
    return [item for item in stripped if item != ""]


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _split_range(value: object) -> object:
    return re.split(r"\s*[-,:]\s*", value.strip("[]")) if isinstance(value, str) else value


def _require_rising(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] > ends[1]:
        raise ValueError("the first port must not be above the last")
    return ends


AnyCase = BeforeValidator(_fold_case)
CommaSeparated = BeforeValidator(_split_commas)
Count = Annotated[int, Field(gt=0), BeforeValidator(_refuse_bool)]
Seconds = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(_refuse_bool)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(_refuse_bool)]
PortOrZero = Annotated[int, Field(ge=0, le=65535), BeforeValidator(_refuse_bool)]
PortRange = Annotated[tuple[Port, Port], BeforeValidator(_split_range), AfterValidator(_require_rising)]


class Config(BaseModel):
    """The base of our settings: a frozen pydantic model."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


ConfigT = TypeVar("ConfigT", bound=Config)


def parse(model: type[ConfigT], values: Mapping[str, Any]) -> ConfigT:
    """Validates `values`, and raises a ConfigError that names each bad key. None and blanks are unset."""
    given = {key: value.strip() if isinstance(value, str) else value for key, value in values.items()}
    try:
        return model.model_validate({k: v for k, v in given.items() if v is not None and v != ""})
    except ValidationError as invalid:
        problems = [_describe(error, values) for error in invalid.errors()]
        raise ConfigError("; ".join(problems)) from None


def extra_config(kv_transfer_config: Any, known: set[str]) -> dict[str, Any]:
    """Reads `kv_connector_extra_config` from vLLM's KVTransferConfig, and warns of keys not `known`."""
    extra = getattr(kv_transfer_config, "kv_connector_extra_config", None) or {}
    if not isinstance(extra, Mapping):
        raise ConfigError(f"kv_connector_extra_config must be a dict, not a {type(extra).__name__}")
    values = {str(key).strip(): value for key, value in extra.items()}
    for key in values.keys() - known:
        nearest = difflib.get_close_matches(key.lower(), known, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        log.warning("ignoring the unknown config key %r%s", key, hint)
    return values


def _describe(error: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    location, message = error["loc"], str(error["msg"]).removeprefix("Value error, ")
    if not location:
        return message
    key = str(location[0])
    if error["type"] == "missing" and len(location) == 1:
        return f"{key} is required"
    shown = "<hidden>" if key == "secret" else repr(values.get(key))
    return f"bad value {shown} for {key}: {message}"
