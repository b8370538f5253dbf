import pytest

from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError, DeadlineError, PeerError
from ascend_kv.tools import ranks
from tests.support import free_port


class _Rank:
    """One rank of a launch, in a child process."""

    def join(self, timeout_s):
        self.ranks = ranks.Ranks(ranks.place(), "test", timeout_s)

    def exchange_addresses(self):
        with self.ranks as everyone:
            everyone.barrier()
            return everyone.exchange(Address("host", everyone.local_rank), Address)

    def fail(self):
        with self.ranks:
            raise ConfigError("no such device")


@pytest.fixture
def launch(spawn):
    def start(size, timeout_s=60):
        shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        processes = [
            spawn(_Rank, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % 2)})
            for rank in range(size)
        ]
        for process in processes:
            process.join(timeout_s)
        return processes

    return start


def test_everyone_gets_every_value_in_rank_order(launch):
    processes = launch(3)
    for process in reversed(processes):
        process.begin("exchange_addresses")
    assert [process.finish() for process in processes] == [[("host", 0), ("host", 1), ("host", 0)]] * 3


def test_one_ranks_error_reaches_the_others(launch):
    waiting, failing = launch(2)
    waiting.begin("exchange_addresses")
    with pytest.raises(ConfigError):
        failing.fail()
    with pytest.raises(PeerError, match="rank 1 failed: no such device"):
        waiting.finish()


def test_a_timeout_lists_the_missing_ranks(launch):
    _, waiting, _ = launch(3, timeout_s=2)
    with pytest.raises(DeadlineError, match=r"ranks \[0, 2\] did not come"):
        waiting.exchange_addresses()


def test_a_dead_store_is_reported_with_its_address(launch):
    host, other = launch(2)
    host.kill()
    with pytest.raises(PeerError, match=r"store at 127\.0\.0\.1"):
        other.exchange_addresses()


def test_the_launchers_variables_are_checked(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    assert ranks.place() is None
    for name, value in {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "::1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="RANK is 2, but WORLD_SIZE only 2"):
        ranks.place()
