"""Sends tensors between two NPUs through LLMDataDist's pool, in order and by key.

python examples/pipe_on_pool.py              # on the emulator, with no NPU
python examples/pipe_on_pool.py P_IP D_IP    # on NPUs 0 and 1, whose device IPs these are
"""

import multiprocessing
import sys
from multiprocessing.synchronize import Event

import torch

from ascend_kv import AscendPipe, emulator


def open_pipe(role: str, device: int, device_ips: list[str]) -> AscendPipe:
    if not device_ips:
        emulator.install(cann="8.2")
    prefill_ip, decode_ip = device_ips or ["198.51.100.10", "198.51.100.20"]
    config = {
        "kv_role": role,
        "kv_buffer_size": 64 << 20,
        "prefill_device_ips": [prefill_ip],
        "decode_device_ips": [decode_ip],
        "timeout_s": 60,
    }
    return AscendPipe(0, device, config)


def produce(device_ips: list[str], received: Event) -> None:
    with open_pipe("kv_producer", 0, device_ips) as pipe:
        pipe.send_tensor(torch.arange(1024, dtype=torch.int32))
        pipe.send_tensor(torch.ones(128, 8, 128, dtype=torch.bfloat16), "layer 0")
        received.wait()  # the pool is this process's memory, and carries one way only


def consume(device_ips: list[str]) -> None:
    with open_pipe("kv_consumer", 1, device_ips) as pipe:
        by_key, in_order = pipe.recv_tensor("layer 0"), pipe.recv_tensor()
        assert by_key is not None and by_key.cpu().eq(1).all()
        assert in_order is not None and in_order.cpu().tolist() == list(range(1024))
        print("both tensors arrived", "on NPU 1" if device_ips else "on the emulator")


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit(__doc__)
    # A process has one LLMDataDist, so each end needs its own.
    context = multiprocessing.get_context("spawn")
    received = context.Event()
    producer = context.Process(target=produce, args=(sys.argv[1:], received), daemon=True)
    producer.start()
    consume(sys.argv[1:])
    received.set()
    producer.join()
