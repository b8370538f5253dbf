"""The weight-transfer engine in each vLLM worker. Its backend name is `ascend_kv`."""

from ascend_kv.vllm_support import compat  # noqa: F401  # isort: skip (first, to refuse an old vLLM by name)

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo
from vllm.model_executor.model_loader import reload

from ascend_kv.base import config
from ascend_kv.base.config import Config
from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError
from ascend_kv.vllm_support import checkpoint, connector_config, weight_samples, weight_version
from ascend_kv.vllm_support.internals import WeightWorker
from ascend_kv.weights import folder, reader, workers
from ascend_kv.weights.reader import NamedTensor


@dataclass
class RawInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """A request's unvalidated body. It is validated later, where an error can be raised safely."""

    body: dict[str, Any]


class _Source(Config):
    """Where the weights come from.

    It holds no secret or other setting, because anyone who reaches vLLM's port can send one.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    version: str | None = None
    publisher: str | None = None
    folder: Path | None = None


class AscendKVWeightEngine(WeightTransferEngine):  # type: ignore[misc]
    """Loads weights into a vLLM worker, from a publisher or a folder.

    It keeps no connection between updates, so a trainer may come, go or restart.
    """

    init_info_cls = update_info_cls = RawInfo

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._worker = WeightWorker(self)
        vllm_config = self._worker.vllm_config
        self._worker.answer_for_ranks(partial(workers.ranks, vllm_config.parallel_config))
        self._settings = connector_config.read_if_ours(vllm_config.kv_transfer_config)
        self._publisher: Address | None = None
        # Read now, since the folder may be written again. A push need not replace every tensor.
        self._samples = checkpoint.sample_weights(vllm_config) or {}

    def parse_init_info(self, init_dict: dict[str, Any]) -> RawInfo:
        return RawInfo(init_dict)

    def parse_update_info(self, update_dict: dict[str, Any]) -> RawInfo:
        return RawInfo(update_dict)

    def init_transfer_engine(self, init_info: RawInfo) -> None:
        """Remembers the publisher, and checks that the version or folder exists if one is named."""
        with self._fail_together():
            self._worker.abandon_update()
            source = config.parse(_Source, init_info.body)
            if source.folder:
                folder.files_of(source.folder)
            elif source.version:
                reader.describe(self._settings, self._publisher_of(source), source.version)
            if source.publisher:
                self._publisher = Address.parse(source.publisher)

    def start_weight_update(self) -> None:
        with self._fail_together():
            reload.initialize_layerwise_reload(self.model)

    def receive_weights(
        self, update_info: RawInfo, load_weights: Callable[[Iterable[NamedTensor]], object] | None = None
    ) -> None:
        """Pulls a version into the model.

        vLLM 0.23 passes `load_weights`, and starts and finishes the reload itself.
        """
        with self._fail_together():
            source = config.parse(_Source, update_info.body)
            if not source.version:
                raise ConfigError("update_info needs a version")
            tensors = (
                folder.tensors_in(source.folder)
                if source.folder
                else reader.pull(self._settings, self._publisher_of(source), source.version)
            )
            weight_version.WorkerVersion.begin()
            with closing(tensors):
                (load_weights or self.model.load_weights)(map(self._sample, tensors))
            digest = weight_samples.digest(self._samples)
            weight_version.WorkerVersion.version = weight_version.Version(source.version, digest)

    def finish_weight_update(self) -> None:
        with self._fail_together():
            reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        self._publisher = None

    @staticmethod
    def trainer_send_weights(iterator: Iterator[NamedTensor], trainer_args: dict[str, Any]) -> None:
        """Publishes weights for vLLM 0.23's trainer side.

        `trainer_args` holds a `version` and a `publisher`, which is a WeightPublisher.
        """
        trainer_args["publisher"].publish(trainer_args["version"], iterator)

    def _sample(self, named: NamedTensor) -> NamedTensor:
        self._samples[named[0]] = weight_samples.of_tensor(*named)
        return named

    def _fail_together(self) -> AbstractContextManager[None]:
        return workers.fail_together(self._worker.abandon_update)

    def _publisher_of(self, source: _Source) -> Address:
        if publisher := Address.parse(source.publisher) if source.publisher else self._publisher:
            return publisher
        raise ConfigError("no publisher is known: initialise the engine with one, or name a folder")
