"""The KV pool's storage library, `memcache_hybrid`, with a file for each object.

The files lie beside the one that `MMC_LOCAL_CONFIG_PATH` names. Nothing is evicted, so leases do nothing.
"""

import ctypes
import hashlib
import os
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

_OBJECT_BYTES = 1 << 26  # a global address is an object's number times this, plus an offset
_TO_POOL = 0
_ABSENT = -1


class DistributedObjectStore:
    def init(self, device_id, init_bm=True):
        self._folder = Path(os.environ["MMC_LOCAL_CONFIG_PATH"]).parent
        return 0

    def _succeed(self, *args):
        return 0

    close = register_buffer = unregister_buffer = batch_remove_lease = _succeed

    def batch_is_exist(self, keys):
        return [int(self._file(_address(key), "done").exists()) for key in keys]

    # Whole objects

    def batch_put_from_layers(self, keys, pointers, sizes, direction):
        self.batch_alloc(keys, [sum(each) for each in sizes])
        self._copy_objects(keys, pointers, sizes, direction)
        return self.batch_write_finish(keys, [0] * len(keys))

    def batch_get_into_layers(self, keys, pointers, sizes, direction):
        if not all(self.batch_is_exist(keys)):
            return [_ABSENT] * len(keys)
        self._copy_objects(keys, pointers, sizes, direction)
        return [0] * len(keys)

    def _copy_objects(self, keys, pointers, sizes, direction):
        for key, places, lengths in zip(keys, pointers, sizes, strict=True):
            self.batch_copy(accumulate(lengths[:-1], initial=_address(key)), places, lengths, direction)

    # Layer by layer

    def batch_alloc(self, keys, sizes, replicas=1, lease_ms=0):
        for key, size in zip(keys, sizes, strict=True):
            assert size <= _OBJECT_BYTES
            with self._file(_address(key)).open("ab") as file:
                file.truncate(size)
        return [_address(key) for key in keys]

    def batch_copy(self, addresses, pointers, sizes, direction):
        for address, pointer, size in zip(addresses, pointers, sizes, strict=True):
            memory = (ctypes.c_char * int(size)).from_address(int(pointer))
            with self._file(int(address)).open("r+b") as file:
                file.seek(int(address) % _OBJECT_BYTES)
                copied = file.write(memory) if direction == _TO_POOL else file.readinto(memory)
            assert copied == size
        return 0

    def batch_write_finish(self, keys, results):
        for key in keys:
            self._file(_address(key), "done").touch()
        return [0] * len(keys)

    def batch_add_lease(self, keys, lease_ms):
        return [0 if exists else _ABSENT for exists in self.batch_is_exist(keys)]

    def batch_get_key_info(self, keys):
        return [self._info(_address(key)) for key in keys]

    def _info(self, address):
        size = self._file(address).stat().st_size if self._file(address, "done").exists() else 0
        return SimpleNamespace(size=lambda: size, gva_list=lambda: [address] if size else [])

    def _file(self, address, suffix="bytes"):
        return self._folder / f"{address // _OBJECT_BYTES}.{suffix}"


def _address(key):
    return int(hashlib.sha256(key.encode()).hexdigest()[:9], 16) * _OBJECT_BYTES
