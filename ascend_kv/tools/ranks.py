"""The ranks of a torchrun launch: this process's rank, and an all-gather over torch's `TCPStore`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from typing import Annotated, Any

import msgspec
from pydantic import Field, model_validator

from ascend_kv.base import config, net
from ascend_kv.base.config import Config, Count, Port
from ascend_kv.errors import ConfigError, DeadlineError, PeerError

_ALL_ARRIVED = "all came"
_EXIT_WAIT_S = 5

_Index = Annotated[int, Field(ge=0)]


class Place(Config):
    """This process's rank and the launch's store address, from torchrun's environment variables."""

    rank: _Index = Field(alias="RANK")
    size: Count = Field(alias="WORLD_SIZE")
    local_rank: _Index = Field(0, alias="LOCAL_RANK")
    local_size: Count | None = Field(None, alias="LOCAL_WORLD_SIZE")
    store_host: str = Field(alias="MASTER_ADDR")
    store_port: Port = Field(alias="MASTER_PORT")
    launcher_has_store: bool = Field(False, alias="TORCHELASTIC_USE_AGENT_STORE")
    attempt: _Index = Field(0, alias="TORCHELASTIC_RESTART_COUNT")

    @property
    def spans_hosts(self) -> bool:
        return self.local_size != self.size

    @model_validator(mode="after")
    def _check_rank(self) -> "Place":
        if self.rank >= self.size:
            raise ValueError(f"RANK is {self.rank}, but WORLD_SIZE only {self.size}")
        return self


def place() -> Place | None:
    """Returns this process's `Place`, or None if no launcher started it."""
    return config.parse(Place, os.environ) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def leave_stdout_to_rank_0() -> None:
    """Discards stdout on every rank but 0, so that a launch prints only one report."""
    if (ours := place()) and ours.rank:
        sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


class Ranks:
    """A group of all ranks of a launch, with an all-gather and a barrier.

    Every rank must make the same calls in the same order. If one leaves `with` by an exception, the others
    get a `PeerError`. `name` separates the groups that one launch forms one after another.
    """

    def __init__(self, ours: Place, name: str, timeout_s: float = 120) -> None:
        self.rank, self.size, self.local_rank = ours.rank, ours.size, ours.local_rank
        self._address = net.Address(ours.store_host, ours.store_port)
        self._hosts_store = ours.rank == 0 and not ours.launcher_has_store
        self._timeout_s = timeout_s
        self._round = 0
        with self._store_errors():
            self._store = self._open(f"ascend_kv/{ours.attempt}/{name}")

    def exchange(self, value: object, kind: Any = Any) -> list[Any]:
        """Returns every rank's value, in rank order. msgspec encodes each, and decodes it as a `kind`."""
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        with self._store_errors():
            self._store.set(keys[self.rank], msgspec.msgpack.encode(value))
            if self._store.add(f"{self._round}/count", 1) == self.size:
                self._end_round(_ALL_ARRIVED)
            if not self._await(f"{self._round}/end", self._timeout_s):
                late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                raise DeadlineError(f"timed out: ranks {late} did not come in {self._timeout_s:g} s")
            if (outcome := self._store.get(f"{self._round}/outcome").decode()) != _ALL_ARRIVED:
                raise PeerError(outcome)
            self._round += 1
            return [msgspec.msgpack.decode(data, type=kind) for data in self._store.multi_get(keys)]

    def barrier(self) -> None:
        self.exchange(None)

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(PeerError), self._store_errors():
            if error:
                self._end_round(f"rank {self.rank} failed: {str(error) or type(error).__name__}")
            if self._store.add("left", 1) == self.size:
                self._store.set("empty", "")
            if self._hosts_store:  # the others may still be reading
                self._await("empty", _EXIT_WAIT_S)

    def _open(self, prefix: str) -> Any:
        distributed = import_module("torch.distributed")  # imported late, because torch takes seconds

        host, port = self._address.resolved()
        if self._hosts_store and not net.is_ours(host):
            raise ConfigError(f"MASTER_ADDR is {self._address.host}, which is not rank 0's machine")
        # Without a socket of ours, the store would listen on every interface.
        listener = net.listen([host], [port])[0].detach() if self._hosts_store else None
        timeout = timedelta(seconds=self._timeout_s)
        store = distributed.TCPStore(
            host,
            port,
            is_master=self._hosts_store,
            timeout=timeout,
            master_listen_fd=listener,
            use_libuv=import_module("torch").__version__ >= "2.8",  # before that, libuv takes no socket
        )
        return distributed.PrefixStore(prefix, store)

    def _end_round(self, outcome: str) -> None:
        """Records the round's outcome unless it has one, so that every rank sees the first failure."""
        self._store.compare_set(f"{self._round}/outcome", "", outcome)
        self._store.set(f"{self._round}/end", "")  # without libuv, compare_set wakes nobody

    def _await(self, key: str, timeout_s: float) -> bool:
        with suppress(RuntimeError):
            self._store.wait([key], timedelta(seconds=timeout_s))
            return True
        return bool(self._store.check([key]))  # raises if the store is gone, which tells that from a timeout

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        """Turns the store's `RuntimeError` into a `PeerError` that gives its address."""
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise PeerError(f"cannot reach the launch's store at {self._address}: {cause}") from None
