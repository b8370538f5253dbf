"""The library's enumerations, other than the status codes."""

from enum import Enum, IntEnum
from typing import TYPE_CHECKING

from .. import cann


class _NamedIntEnum(IntEnum):
    """An `IntEnum` that prints as its name, like a plain `Enum`."""

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


# Before 9.1 these are plain Enums, so `if status:` is always true and `status == 0` always false.
if TYPE_CHECKING:
    ReleaseEnum = Enum
else:
    ReleaseEnum = _NamedIntEnum if cann.release.has_int_enums else Enum


class LLMRole(ReleaseEnum):
    """An engine's role. PROMPT is the library's word for prefill."""

    PROMPT = 1
    DECODER = 2
    MIX = 3


class Placement(ReleaseEnum):
    """Whether a cache is in host or device memory."""

    HOST = 0
    DEVICE = 1


class Memtype(Enum):
    """Whether a `MemInfo` is in device or host memory."""

    MEM_TYPE_DEVICE = 0
    MEM_TYPE_HOST = 1


class RegisterMemStatus(Enum):
    """The result of `query_register_mem_status`."""

    OK = 0
    PREPARING = 1
    FAILED = 2


class DataType(Enum):
    """A tensor's element type."""

    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_UINT16 = 7
    DT_UINT32 = 8
    DT_INT64 = 9
    DT_UINT64 = 10
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_STRING = 13
    DT_BF16 = 27


ELEMENT_BYTES = {
    DataType[f"DT_{name}"]: size
    for size, names in (
        (1, "INT8 UINT8 BOOL"),
        (2, "FLOAT16 BF16 INT16 UINT16"),
        (4, "FLOAT INT32 UINT32"),
        (8, "DOUBLE INT64 UINT64"),
    )
    for name in names.split()
}
