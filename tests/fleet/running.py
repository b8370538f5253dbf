"""A fleet that runs from its own scripts in a nursery's environment, seen from pytest."""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ascend_kv.tools.deploy.placement import load
from tests.ascend.setups import TOKENS
from tests.connector.processes import Nursery
from tests.connector.servers import metrics_in
from tests.tools.deploy.fleets import deployed

_DEATH = re.compile("EngineCore (failed to start|encountered a fatal error)")


class Running:
    def __init__(self, nursery: Nursery, topology: Path, flags: list[str]) -> None:
        """Returns once every engine serves behind the proxy. Each also gets `flags`."""
        placement, self._folder = load(topology), deployed(topology)
        self._secret = (self._folder / "secret").read_text().strip()
        arguments = self._folder, Path(sys.executable).parent, placement.topology.proxy.port, flags
        (self.scripts,) = nursery.build("fleet:Fleet", (arguments, {}))
        self.ports = {group.name: group.ports.http[0] for group in placement.groups}
        self.decoders = [
            port for group in placement.groups if group.side == "decode" for port in group.ports.http
        ]
        while len(self.serving()) < sum(len(group.ranks) for group in placement.groups):
            self.require_alive()
            time.sleep(1)

    def require_alive(self) -> None:
        """One rank's death may leave its script waiting for the others, so the logs are read too."""
        ended = self.scripts.ended()
        for script in self._folder.glob("*.sh"):
            log = self.log(script.stem)
            assert script.stem not in ended, log[-6000:]
            assert not _DEATH.search(log), log[-6000:]

    def log(self, script: str) -> str:
        return (self._folder / f"{script}.log").read_text()

    def serving(self) -> list[dict[str, Any]]:
        answer = self.scripts.ask("/status", token=self._secret)
        return (
            [each for each in json.loads(answer[1])["instances"] if each["state"] == "serving"]
            if answer
            else []
        )

    def complete(self, prompt: list[int], port: int = 0, **fields: Any) -> tuple[int, str]:
        """Through the proxy, unless `port` is an engine's."""
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, **fields}
        return self.scripts.ask("/v1/completions", body, port)

    def tokens(self, prompt: list[int], **fields: Any) -> list[int]:
        status, text = self.complete(prompt, logprobs=0, return_tokens_as_token_ids=True, **fields)
        assert status == 200, text
        documents = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) or [text]
        written = (json.loads(each)["choices"][0]["logprobs"]["tokens"] for each in documents)
        return [int(token.removeprefix("token_id:")) for tokens in written for token in tokens]

    def command(self, *arguments: str) -> None:
        status, output = self.scripts.command(list(arguments), self._secret)
        assert not status, output

    def metrics(self, script: str) -> Counter[str]:
        return metrics_in(self.scripts.ask("/metrics", port=self.ports[script])[1])

    def counted_on_decoders(self, metric: str) -> float:
        pages = "".join(self.scripts.ask("/metrics", port=port)[1] for port in self.decoders)
        return sum(map(float, re.findall(rf"^vllm:{metric}\S* (\S+)$", pages, re.MULTILINE)))
