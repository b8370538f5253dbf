import logging

import pytest

from ascend_kv import Node
from ascend_kv.base import config, net
from ascend_kv.base.settings import Settings
from ascend_kv.errors import ConfigError


@pytest.fixture
def secret_file(tmp_path):
    path = tmp_path / "secret"
    path.write_bytes(b"\xef\xbb\xbffrom a file\r\n")
    return path


def secret_of(**given):
    return config.parse(Settings, given).secret_bytes


def test_a_secret_is_found_in_order_of_nearness(secret_file, monkeypatch):
    assert secret_of() == b""
    monkeypatch.setenv("ASCEND_KV_SECRET_FILE", str(secret_file))
    assert secret_of() == b"from a file"
    monkeypatch.setenv("ASCEND_KV_SECRET", "from the environment")
    assert secret_of() == b"from the environment"
    assert secret_of(secret_file=secret_file) == b"from a file"
    assert secret_of(secret="given", secret_file=secret_file) == b"given"


def test_a_secret_file_that_is_empty_or_missing_is_refused(secret_file):
    secret_file.write_text("\n")
    with pytest.raises(ConfigError, match="is empty"):
        Node(secret_file=secret_file)
    secret_file.unlink()
    with pytest.raises(ConfigError, match=r"cannot read the secret file .*No such file"):
        Node(secret_file=secret_file)


def test_only_an_address_off_loopback_warns_and_only_once(caplog):
    with caplog.at_level(logging.WARNING):
        for ip in ("127.0.0.1", "::1", "192.0.2.77", "192.0.2.77"):
            net.warn_if_exposed(ip)
    assert [record.args for record in caplog.records] == [("192.0.2.77",)]
