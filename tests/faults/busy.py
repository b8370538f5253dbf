"""A program whose Nodes are never closed, and are busy until it ends in the way that its argument names."""

import gc
import json
import os
import sys
import threading
from contextlib import suppress

import torch

from ascend_kv import KVError, Node, empty
from ascend_kv.errors import ClosedError


def start():
    source = empty((4, 1 << 20), torch.int8).fill_(7)
    return Node([source, source.clone()]), Node(list(torch.zeros(2, 4, 1 << 20, dtype=torch.int8)))


def transfer(owner, reader):
    for pull in [reader.pull(owner.offer([block]).ticket, [block]) for block in range(4)]:
        pull.result(60)


def transfer_until_closed(nodes):
    with suppress(KVError):
        while True:
            transfer(*nodes)


def as_a_forked_child(nodes):
    try:
        transfer(*nodes)
    except ClosedError as error:
        print(error, flush=True)
    for node in nodes:
        node.close()
    transfer(*start())


def main(ending):
    nodes = start()
    transfer(*nodes)
    print(json.dumps(nodes[0].offer([0]).ticket), flush=True)
    if ending == "signal":
        while True:
            transfer(*nodes)
    if ending == "orphan":
        if not os.fork():
            print("forked", flush=True)
        sys.stdin.read()
        return
    threading.Thread(target=transfer_until_closed, args=(nodes,), daemon=True).start()
    if ending == "fork":
        if not (child := os.fork()):
            as_a_forked_child(nodes)
            return
        print("the child's status:", os.waitpid(child, 0)[1])
        transfer(*nodes)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1])
    gc.collect()
