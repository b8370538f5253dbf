"""The publisher behind vLLM's trainer-side interface, which versions after 0.23 have."""

import secrets
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from ascend_kv.vllm_support.weight_version import BACKEND
from ascend_kv.weights.publisher import WeightPublisher


@dataclass
class AscendKVTrainerInfo(TrainerInitInfo):  # type: ignore[misc]
    """The argument of vLLM's `trainer_init` that selects this backend."""

    backend: ClassVar[str] = BACKEND

    settings: dict[str, Any] = field(default_factory=dict)  # of the WeightPublisher


class AscendKVTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """vLLM's trainer-side engine over a WeightPublisher.

    As with vLLM's other backends, the caller pauses the engines and flushes their caches.
    """

    init_info_cls = AscendKVTrainerInfo
    _publisher: WeightPublisher | None = None

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> "AscendKVTrainerEngine":
        engine = cls(client=client, source=source, is_sender=init_info.is_sender)
        if init_info.is_sender:
            engine._publisher = WeightPublisher(**init_info.settings)
        return engine

    def send_weights(self, version: str | None = None) -> None:
        """Publishes the weights and has the engine load them.

        Every rank must call it, because iterating a sharded source is a collective.
        """
        if not self._publisher:
            for _ in self.source:
                pass
            return
        info = {"publisher": self._publisher.address, "version": version or secrets.token_hex(8)}
        self._publisher.publish(info["version"], self.source)
        try:
            self.client.init_weight_transfer_engine(info)
            self.client.start_weight_update()
            self.client.update_weights(info)
            self.client.finish_weight_update(info["version"])
        finally:
            self._publisher.withdraw()

    def shutdown(self) -> None:
        if self._publisher:
            self._publisher.close()


# Register on import: a trainer loads no vLLM plug-in, but must import AscendKVTrainerInfo to use this
# backend.
WeightTransferTrainerFactory.register_engine(BACKEND, AscendKVTrainerEngine)
