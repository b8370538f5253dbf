"""Leases blocks of a paged KV cache in one process, and pulls them into other blocks in another."""

import json
import multiprocessing

import torch

from ascend_kv import Node

LAYERS, SHAPE = 4, (16, 128, 8, 128)  # blocks, tokens, heads, channels


def decode(ticket: str) -> float:
    caches = [torch.zeros(SHAPE) for _ in range(LAYERS)]
    with Node(caches, host="127.0.0.1") as node:
        node.pull(json.loads(ticket), [0, 5, 6]).result()
    return caches[-1][5, 0, 0, 0].item()


if __name__ == "__main__":
    caches = [torch.randn(SHAPE) for _ in range(LAYERS)]
    with (
        Node(caches, host="127.0.0.1", lease_s=60) as node,
        multiprocessing.get_context("spawn").Pool(1) as decoder,
    ):
        lease = node.offer([7, 2, 9])
        received = decoder.apply(decode, [json.dumps(lease.ticket)])  # a ticket travels by any means
        assert lease.wait(timeout=10)  # only now may the blocks be written again
    assert received == caches[-1][2, 0, 0, 0].item()
    print("blocks 7, 2 and 9 arrived in blocks 0, 5 and 6")
