"""The ready topologies, and fleets made from them that can run beside other tests."""

import random
from contextlib import suppress
from pathlib import Path

import yaml

from ascend_kv import net
from ascend_kv.deploy import output
from ascend_kv.deploy.fleet import load
from ascend_kv.errors import ConfigError

READY = Path(__file__).parents[2] / "deploy"
TOPOLOGIES = sorted(READY.glob("*.yaml"))


def free_ports():
    """Topology fields. The kernel's own choice would do no good: deploy refuses that range."""
    for first in random.sample(range(8500, 14000, 500), 11):
        with suppress(ConfigError):
            for port in range(first, first + 402):
                net.listen(["127.0.0.1"], [port])[0].close()
            return {"first_port": first, "proxy": {"port": first + 400, "register_port": first + 401}}
    raise AssertionError("no run of free ports")


def edited(name, folder, **fields):
    """The path of a ready topology's copy, with these top-level fields replaced."""
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load((READY / path.name).read_text()) | fields, sort_keys=False))
    return path


def deployed(path):
    """The folder of scripts."""
    output.write(load(path), folder := output.default_folder(path))
    return folder
