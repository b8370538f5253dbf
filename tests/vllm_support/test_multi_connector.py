import pytest

from ascend_kv.errors import ConfigError
from ascend_kv.vllm_support.multi_connector import require_safe_neighbours

OURS = {"kv_connector": "AscendKVConnector"}


def pool(name="AscendStoreConnector", **extra):
    return {"kv_connector": name, "kv_connector_extra_config": extra}


@pytest.mark.parametrize("name", ["AscendStoreConnector", "MooncakeConnectorStoreV1"])
def test_a_pool_whose_layers_share_buffers_is_refused(name):
    with pytest.raises(ConfigError, match=f"{name} with layerwise_num_shared_buffers"):
        require_safe_neighbours([OURS, pool(name, use_layerwise=True, layerwise_num_shared_buffers=2)])


@pytest.mark.parametrize(
    "extra",
    [
        {"use_layerwise": True, "layerwise_prefetch_layers": 3},
        {"use_layerwise": False, "layerwise_num_shared_buffers": 2},  # which the pool then ignores
    ],
)
def test_a_pool_that_leaves_each_layer_its_blocks_is_accepted(extra):
    require_safe_neighbours([pool(**extra), OURS])
