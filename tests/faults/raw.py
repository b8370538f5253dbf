"""Speaking to a Node of our own without the library's client."""

import json
import socket
import struct
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgpack
import zmq

RECORDINGS = {
    path.stem: json.loads(path.read_text())
    for path in (Path(__file__).parents[1] / "fixtures").glob("*.json")
}


@contextmanager
def dealer(port, shared=None, **options):
    with (
        nullcontext(shared) if shared else zmq.Context() as context,
        context.socket(zmq.DEALER) as connection,
    ):
        for name, value in {"rcvtimeo": 30_000, "linger": 0, **options}.items():
            setattr(connection, name, value)
        connection.connect(f"tcp://127.0.0.1:{port}")
        yield connection


@contextmanager
def relay(port):
    """A port that stands in for `port`, and a function that passes one request on and edits its reply."""
    with zmq.Context() as context, context.socket(zmq.ROUTER) as front, dealer(port) as back:
        front.linger = 0

        def relay_one(edit=None):
            if front.poll(30_000 if edit else 1):
                identity, frame = front.recv_multipart()
                reply = ask(back, frame)
                front.send_multipart([identity, msgpack.packb(edit(reply) if edit else reply)])

        yield front.bind_to_random_port("tcp://127.0.0.1"), relay_one


def request(kind, **body):
    return msgpack.packb({"version": 1, "call": 1, "kind": kind, "body": body})


def ask(connection, frame):
    connection.send(frame)
    return msgpack.unpackb(connection.recv())


def connection_info(node):
    card = msgpack.unpackb(node._agent.store.metadata)
    return {name: msgpack.unpackb(contact) for name, contact in card["contacts"].items()}


def connect(contact):
    """To a port, or to a data listener."""
    if name := contact.get("socket_name"):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"\0{name}")
        connection.settimeout(30)
        return connection
    return socket.create_connection(("127.0.0.1", contact["port"]), timeout=30)


def data_request(key, block, size, magic=b"AKV1", verb=1):
    """For the start of one block of cache 0, as version 1 of the data protocol has it."""
    words = [1, 1, block, 0, 0, 0, size, 1, 0]
    return struct.pack(f"<4sI16s3Q{len(words)}Q", magic, verb, key, 0, size, len(words), *words)


def claim_request(key, holder, blocks=1):
    return struct.pack("<4sI16s3Q32s96s2Q", b"AKV1", 4, key, 0, 0, 1, holder, b"raw", blocks, 0)


def release_request(key):
    return struct.pack("<4sI16s4Q", b"AKV1", 6, key, 0, 0, 1, 0)


def order_request(key, block, size):
    """For one chunk, of the start of one block of cache 0."""
    words = [9, 1, 1, block, 0, 0, 0, size, 1, 0]
    return struct.pack(f"<4sI16s3Q{len(words)}Q", b"AKV1", 7, key, 0, 0, len(words), *words)


def data_reply(connection, size=0):
    """The bytes, or the text of the refusal."""

    def take(count):
        data = b""
        while len(data) < count and (more := connection.recv(count - len(data))):
            data += more
        return data

    fault, text_bytes = struct.unpack("<II", take(8))
    return take(text_bytes).decode() if fault else take(size)
