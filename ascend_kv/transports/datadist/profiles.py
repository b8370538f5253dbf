"""Link profiles: how fast a link pulls segments of each size."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ascend_kv.errors import ConfigError
from ascend_kv.transports.datadist import devices

VERSION = 1
SEGMENT_BYTES = tuple(16 << 10 << doubling for doubling in range(8))

# GB/s at each of SEGMENT_BYTES, as the vendor measured it with the HIXL engine: benchmarks/performance_en.md
# of hicann/hixl at 9ed283b. `default` is its communication-domain path.
_VENDOR_FIGURES = {
    "a2/one-host/hccs/default": (1.387, 2.744, 5.497, 10.991, 22.037, 26.405, 27.027, 27.345),
    "a2/one-host/hccs/hixl_cs": (10.265, 15.453, 19.748, 22.81, 24.752, 25.752, 26.281, 26.814),
    "a2/one-host/roce/default": (0.701, 1.397, 2.778, 5.538, 11.273, 20.366, 23.676, 24.042),
    "a2/one-host/roce/hixl_cs": (18.397, 22.904, 23.519, 23.655, 23.73, 23.746, 23.74, 23.898),
    "a2/two-hosts/roce/default": (0.703, 1.296, 2.705, 5.611, 11.055, 16.295, 24.006, 24.134),
    "a2/two-hosts/roce/hixl_cs": (18.056, 22.599, 23.332, 23.488, 23.564, 23.548, 23.525, 23.664),
    "a3/one-host/hccs/default": (15.016, 30.106, 52.557, 80.165, 110.322, 132.348, 143.571, 158.189),
    "a3/one-host/hccs/hixl_cs": (17.208, 34.829, 60.441, 88.537, 116.639, 136.33, 150.467, 165.265),
    "a3/one-host/roce/default": (10.445, 6.713, 10.689, 17.41, 22.853, 23.385, 23.424, 23.572),
    "a3/one-host/roce/hixl_cs": (18.144, 23.127, 23.698, 23.76, 23.803, 23.83, 23.817, 23.917),
    "a3/two-hosts/hccs/default": (5.041, 10.09, 18.747, 32.633, 53.585, 77.99, 98.584, 117.531),
    "a3/two-hosts/roce/default": (10.713, 6.518, 10.587, 16.275, 22.861, 23.377, 23.4, 23.509),
    "a3/two-hosts/roce/hixl_cs": (17.814, 23.04, 23.548, 23.673, 23.674, 23.681, 23.663, 23.828),
}


class Profile(Struct, frozen=True):
    """A link's bandwidth at each segment size. As JSON, it is also the format of a profile file."""

    version: int
    source: str
    segment_bytes: Annotated[tuple[Annotated[int, Meta(gt=0)], ...], Meta(min_length=1)]
    gb_per_s: tuple[Annotated[float, Meta(gt=0)], ...]

    def __post_init__(self) -> None:
        if self.version != VERSION:
            raise ValueError(f"the file has version {self.version}; this release reads version {VERSION}")
        if len(self.segment_bytes) != len(self.gb_per_s):
            raise ValueError("segment_bytes and gb_per_s differ in length")
        if sorted(set(self.segment_bytes)) != list(self.segment_bytes):
            raise ValueError("segment_bytes must rise")

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load(name_or_path: str) -> Profile:
    if figures := _VENDOR_FIGURES.get(name_or_path.lower()):
        return Profile(VERSION, f"the vendor's figures for {name_or_path.lower()}", SEGMENT_BYTES, figures)
    problem = f"bad value {name_or_path!r} for link_profile"
    try:
        return msgspec.json.decode(
            Path(name_or_path).read_text(encoding="utf-8-sig"), type=Profile, strict=False
        )
    except OSError as error:
        raise ConfigError(
            f"{problem}: {error.strerror}; the built-in ones are {', '.join(_VENDOR_FIGURES)}"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{problem}: {error}") from None


def likely(device_name: str, *, same_host: bool, hixl_cs: bool) -> Profile:
    """Returns the built-in profile for the link that these devices would use by default."""
    chip = "a2" if devices.generation(device_name) == "a2" else "a3"  # the vendor lists none for A5
    forces_roce = os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1"
    # Nor does it list hixl_cs over HCCS between hosts. RoCE's figures are then a lower bound.
    link = "roce" if forces_roce or (not same_host and (chip == "a2" or hixl_cs)) else "hccs"
    return load(
        f"{chip}/{'one-host' if same_host else 'two-hosts'}/{link}/{'hixl_cs' if hixl_cs else 'default'}"
    )
