"""What differs between CANN releases, and the status codes that they share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    """The features and limits of one CANN release."""

    name: str
    has_listen: bool = True
    has_hixl: bool = False
    has_resource_1_3: bool = False
    has_int_enums: bool = False
    has_separate_v1_types: bool = False
    max_link_retries: int = 100
    max_pull_entries: int = 7160  # tensors + 2 * runs


RELEASES = {
    # Its source is not public, so its pool is taken to be 8.5's.
    "8.2": Release("8.2", has_listen=False, max_link_retries=10),
    "8.5": Release("8.5", max_link_retries=10),
    "9.0": Release("9.0", has_hixl=True),
    "9.1": Release(
        "9.1",
        has_hixl=True,
        has_resource_1_3=True,
        has_int_enums=True,
        has_separate_v1_types=True,
        max_pull_entries=131064,
    ),
}

# `install` sets this once, before it imports `api`, whose class definitions depend on it.
release = RELEASES["9.1"]

_BASE = 0x5010B000
STATUS_VALUES = {
    "SUCCESS": 0,
    "FAILED": 0xFFFFFFFF,
    "UNKNOWN_ERROR": -1,
    "WAIT_PROCESS_TIMEOUT": _BASE + 1,
    "KV_CACHE_NOT_EXIST": _BASE + 2,
    "REPEAT_REQUEST": _BASE + 3,
    "REQUEST_ALREADY_COMPLETED": _BASE + 4,
    "PARAM_INVALID": _BASE + 5,
    "ENGINE_FINALIZED": _BASE + 6,
    "NOT_YET_LINK": _BASE + 7,
    "ALREADY_LINK": _BASE + 8,
    "LINK_FAILED": _BASE + 9,
    "UNLINK_FAILED": _BASE + 10,
    "NOTIFY_PROMPT_UNLINK_FAILED": _BASE + 11,
    "CLUSTER_NUM_EXCEED_LIMIT": _BASE + 12,
    "PROCESSING_LINK": _BASE + 13,
    "DEVICE_OUT_OF_MEMORY": _BASE + 14,
    "PREFIX_ALREADY_EXIST": _BASE + 15,
    "PREFIX_NOT_EXIST": _BASE + 16,
    "SEQ_LENOVERLIMIT": _BASE + 17,
    "NO_FREE_BLOCK": _BASE + 18,
    "BLOCKS_OUT_OF_MEMORY": _BASE + 19,
    "EXIST_LINK": _BASE + 24,
    "FEATURE_NOT_ENABLED": _BASE + 25,
    "TIMEOUT": _BASE + 26,
    "LINK_BUSY": _BASE + 27,
    "OUT_OF_MEMORY": _BASE + 28,
    "DEVICE_MEM_ERROR": 507053,
    "SUSPECT_REMOTE_ERROR": 507057,
}
