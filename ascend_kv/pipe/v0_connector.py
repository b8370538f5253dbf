"""vllm-ascend 0.9.1's SimpleConnector on our pipe."""

from typing import Any

from vllm import envs
from vllm_ascend.distributed.kv_transfer.simple_connector import SimpleConnector

from ascend_kv.pipe.lookup import AscendLookupBuffer
from ascend_kv.pipe.pipe import AscendPipe


class AscendPipeConnector(SimpleConnector):  # type: ignore[misc]
    """A SimpleConnector that uses AscendPipe.

    It is a subclass because SimpleConnector hard-codes its pipe.
    """

    def __init__(self, rank: int, local_rank: int, config: Any) -> None:
        # The base constructor would start its own LLMDataDist, so we set what its other methods read.
        self.config = config
        self.rank = rank
        self.local_rank = local_rank
        self.model_config = config.model_config.hf_config
        self.tp_size = config.parallel_config.tensor_parallel_size
        self.is_deepseek_mla = config.model_config.is_deepseek_mla
        self.use_mla_opt = not envs.VLLM_MLA_DISABLE
        self._pipe = AscendPipe(rank, local_rank, config.kv_transfer_config, port_offset=rank)
        self.producer_buffer = self.consumer_buffer = AscendLookupBuffer(self._pipe)

    def close(self) -> None:
        self._pipe.close()
