import pytest

from tests.connector.servers import MODEL

from .hosts import two_hosts


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


@pytest.fixture
def host(hosts):
    return hosts[0]


@pytest.fixture(scope="session")
def model():
    """Downloads the docs' model, which a namespace could not, and returns its folder."""
    import huggingface_hub

    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
