"""A part of each worker extension: it holds a read up, as a slow link would."""

import threading

from vllm.distributed.kv_transfer import get_kv_transfer_group


class Stalls:
    def stall_next_read(self) -> None:
        store = get_kv_transfer_group()._worker._agent.store
        self._stalled, self._resumed = threading.Event(), threading.Event()

        def stall(*arguments: object) -> object:
            del store.read
            self._stalled.set()
            self._resumed.wait()
            return store.read(*arguments)

        store.read = stall

    def is_read_stalled(self) -> bool:
        return self._stalled.is_set()

    def resume_read(self) -> None:
        self._resumed.set()
