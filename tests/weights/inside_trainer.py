"""Sends a checkpoint through vLLM's trainer-side interface: `python -m ... ENGINE_URL FOLDER`."""

import sys

import transformers
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from ascend_kv.weights.trainer import AscendKVTrainerInfo

if __name__ == "__main__":
    url, folder = sys.argv[1:]
    sender = WeightTransferTrainerFactory.trainer_init(
        AscendKVTrainerInfo(rank=0),
        client=HTTPVLLMWeightSyncClient(url),
        source=ModuleSource(transformers.AutoModelForCausalLM.from_pretrained(folder)),
    )
    sender.send_weights()
    sender.shutdown()
