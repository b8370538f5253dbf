"""deploy/cpu-2p2d.yaml, started from its own scripts."""

import random
import sys
import time
from pathlib import Path

import openai

from ascend_kv.tools.deploy import proxies
from ascend_kv.tools.deploy.placement import load
from tests.connector import environments
from tests.connector.processes import Program, variables_for
from tests.connector.servers import MODEL
from tests.connector.test_http import RECIPE, STORY
from tests.proxy.proxies import RouterClient
from tests.support import eventually
from tests.tools.deploy.fleets import deployed, edited, free_ports

PROMPTS = STORY, RECIPE, "One, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve,"


class Fleet:
    """The processes of deploy/cpu-2p2d.yaml, started from its scripts, and clients for them."""

    def __init__(self, folder, stack, proxy=None, **fields):
        ports = free_ports()
        ports["proxy"] |= proxy or {}
        path = edited("cpu-2p2d", folder, **ports, **fields)
        placement, self._scripts, self._stack = load(path), deployed(path), stack
        self.secret_file = self._scripts / "secret"
        secret = self.secret_file.read_text().strip()
        self.proxies = {
            each.name: RouterClient(each.port, secret) for each in proxies.replicas(placement.topology)
        }
        self.proxy = self.proxies["proxy"]
        self.engines = {group.name: RouterClient(group.ports.http[0]) for group in placement.groups}
        self.programs = {}
        vllm = folder / "vllm"
        python = environments.environment(environments.CURRENT).python
        vllm.write_text(f'#!/bin/sh\nexec {python} -m vllm.entrypoints.cli.main "$@"\n')
        vllm.chmod(0o755)
        self._variables = variables_for(environments.CURRENT)
        self._variables["PATH"] = f"{folder}:{Path(sys.executable).parent}:/usr/bin:/bin"

    def start(self, *names):
        for name in names:
            log = self._scripts.parent / f"{name}-{time.monotonic_ns()}.log"
            self.programs[name] = Program([self._scripts / f"{name}.sh"], log, **self._variables)
            self._stack.callback(self.programs[name].kill)
        for name in names:
            self.programs[name].await_ready(
                lambda n=name: (self.engines | self.proxies)[n].answers("/health")
            )
        for name in set(names) - set(self.proxies):
            assert eventually(lambda name=name: self.state(name) == "serving", timeout_s=5)

    def address(self, name):
        return f"127.0.0.1:{self.engines[name].port}"

    def state(self, name):
        return self.proxy.states().get(self.address(name))

    def counted(self, name, metric):
        """Sums an engine's counter over its labels. The `_created` samples beside it are times."""
        samples = self.engines[name].metrics().items()
        return sum(n for key, n in samples if key.startswith(f"vllm:{metric}") and "_created" not in key)

    def await_work(self, name):
        before = self.counted(name, "request_success:")
        assert eventually(lambda: self.counted(name, "request_success:") > before, timeout_s=120)


def client_of(router):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0, timeout=120)


def complete(client, prompt, *, stream=False):
    salt = {"cache_salt": str(random.random())}  # so that D never has the prompt already
    answer = client.completions.create(
        model=MODEL, prompt=prompt, max_tokens=6, temperature=0, stream=stream, extra_body=salt
    )
    return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))
