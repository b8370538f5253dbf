"""Sends tensors from one process to another through an AscendPipe: first in order, and then by key.

Between two hosts, run `produce` on one and `consume` on the other, with the producer's `kv_ip`.
"""

import multiprocessing

import torch

from ascend_kv import AscendPipe

CONFIG = {"kv_ip": "127.0.0.1", "kv_port": 14579, "timeout_s": 60}


def produce() -> None:
    with AscendPipe(0, 0, {"kv_role": "kv_producer", **CONFIG}) as pipe:
        for step in range(3):
            pipe.send_tensor(torch.full((2, 1024), step))
        for layer in range(2):
            pipe.send_tensor(torch.full((128, 8, 128), layer, dtype=torch.bfloat16), f"layer {layer}")
        pipe.recv_tensor()  # a tensor waits with its sender, so stay until the consumer has them all


def consume() -> None:
    with AscendPipe(0, 0, {"kv_role": "kv_consumer", **CONFIG}) as pipe:
        for step in range(3):
            tensor = pipe.recv_tensor()
            assert tensor is not None and tensor.eq(step).all()
            print(f"in order: step {step}, shape {tuple(tensor.shape)}")
        for layer in (1, 0):
            tensor = pipe.recv_tensor(f"layer {layer}")
            assert tensor is not None and tensor.eq(layer).all()
            print(f"by key: layer {layer}, {tensor.dtype}")
        pipe.send_tensor(None)


if __name__ == "__main__":
    producer = multiprocessing.get_context("spawn").Process(target=produce, daemon=True)
    producer.start()
    consume()
    producer.join()
