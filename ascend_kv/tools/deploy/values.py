"""The kinds of value in a topology file. Each arrives as text, a list or a mapping."""

import json
import re
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ascend_kv.base.config import CommaSeparated

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_OUR_FLAGS = re.compile(
    r"model|host|port|[tpd]p|(tensor|pipeline)(-parallel(-size)?)?|data-parallel-(size|rank|address|rpc-port)"
    r"|kv-transfer-config(\..*)?"
)
_OUR_VARIABLES = re.compile(
    r"VLLM_HOST_IP|HCCL_IF_IP|(GLOO|TP|HCCL)_SOCKET_IFNAME|ASCEND_RT_VISIBLE_DEVICES|ASCEND_KV_SECRET_FILE"
)
_SECRETS = {
    "api-key": "VLLM_API_KEY",
    "hf-token": "HF_TOKEN",
    "VLLM_API_KEY": "it",
    "HF_TOKEN": "it",
    "ASCEND_KV_SECRET": "it",
}


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


def typed(value: Any) -> Any:
    """Converts text that looks like a number or a boolean, quoted or not, into one for JSON."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, str):
        return json.loads(value) if _NUMBER.fullmatch(value) else _BOOLEANS.get(value.lower(), value)
    return value


def is_loopback(address: str) -> bool:
    return IPv4Address(address).is_loopback


def _no_secret(name: str) -> str:
    if name in _SECRETS:
        raise ValueError(
            f"a secret must not be written into scripts; export {_SECRETS[name]} where they run, "
            "or name a Secret in kubernetes.engines.secret_env"
        )
    return name


def _unreserved_name(pattern: re.Pattern[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if pattern.fullmatch(name):
            raise ValueError("this is worked out from the rest of the topology, so leave it out")
        return name

    return check


def _dashed(flag: str) -> str:
    name, dot, inner = flag.removeprefix("--").partition(".")
    return name.replace("_", "-") + dot + inner


def _require_distinct_flags(flags: Any) -> Any:
    """Refuses two spellings of one flag, of which the last would win."""
    spellings: dict[str, str] = {}
    for flag in flags if isinstance(flags, dict) else ():
        if (earlier := spellings.setdefault(_dashed(flag), flag)) != flag and flags[earlier] != flags[flag]:
            raise ValueError(f"{earlier} and {flag} are one flag, but their values differ")
    return flags


def _flag_value(value: Any) -> bool | list[str]:
    """Parses a flag's value into a boolean for a switch, or else the words that follow the flag."""
    if value is None or value == []:
        raise ValueError("it has no value; write true for a flag that takes none")
    if isinstance(value, str) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    items = value if isinstance(value, list) else [value]
    words = [item if isinstance(item, str) else json.dumps(typed(item)) for item in items]
    if len(words) > 1 and any(word.startswith("-") for word in words):
        raise ValueError("vLLM would take an item that starts with a dash for a flag")
    return words


def _expand_spans(value: Any) -> Any:
    """Expands device ranges, so that `0-3,6` becomes `[0, 1, 2, 3, 6]`."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    numbers: list[int] = []
    for item in items:
        if not (span := re.fullmatch(r"\s*([0-9]{1,2})\s*(?:-\s*([0-9]{1,2})\s*)?", str(item))):
            raise ValueError("expected device numbers, such as 0-7 or [4, 6]")
        if span[2] and int(span[2]) < int(span[1]):
            raise ValueError(f"the range {span[0].strip()} runs backwards")
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    if not numbers:
        raise ValueError("it lists no device")
    if repeated := [number for number in numbers if numbers.count(number) > 1]:
        raise ValueError(f"two processes would claim device {repeated[0]}")
    return numbers


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _one_host(text: str) -> str:
    try:
        ip = IPv4Address(text)
    except ValueError:
        raise ValueError("expected an IPv4 address; HCCL and LLMDataDist take no names") from None
    if ip.is_unspecified or ip.is_multicast:
        raise ValueError("expected the address of one host, at which the others can reach it")
    return text


Text = Annotated[str, matching(r"[^\x00\ud800-\udfff]*", "text that a shell can hold")]
Word = Annotated[Text, matching(r"[^-\s][^\n]*", "one line that does not start with a dash")]
Label = Annotated[
    str, matching(r"[a-z]([-a-z0-9]{0,30}[a-z0-9])?", "up to 32 lower-case letters, digits and dashes")
]
Interface = Annotated[str, matching(r"[\w.:@-]{1,15}", "the name of a network interface, such as eth0")]
Ip = Annotated[str, AfterValidator(_one_host)]
Ips = Annotated[tuple[Ip, ...], CommaSeparated]
Devices = Annotated[tuple[int, ...], BeforeValidator(_expand_spans)]
Flag = Annotated[
    str,
    AfterValidator(_dashed),
    matching(r"[a-z][-\w.]*", "the long name of a flag of vllm serve"),
    AfterValidator(_no_secret),
    AfterValidator(_unreserved_name(_OUR_FLAGS)),
]
Flags = Annotated[
    dict[Flag, Annotated[bool | list[Text], BeforeValidator(_flag_value)]],
    BeforeValidator(_require_distinct_flags),
]
SecretVariable = Annotated[
    str,
    matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable"),
    AfterValidator(_unreserved_name(_OUR_VARIABLES)),
]
Variable = Annotated[SecretVariable, AfterValidator(_no_secret)]
Variables = dict[Variable, Text]
Json = Annotated[dict[str, Any], AfterValidator(typed)]
# An empty entry would stand for the working directory.
Folder = Annotated[Text, matching(r"(?s)[^:]+(:[^:]+)*", "a folder, or several with colons between them")]
Paths = dict[Variable, Annotated[list[Folder], BeforeValidator(_listed), Field(min_length=1)]]
