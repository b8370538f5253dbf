"""Reads recorded `vllm serve` commands with the vLLM of this environment, and prints what it made of each.

python -m tests.tools.deploy.inside_vllm COMMANDS.json RESULTS.json
"""

import json
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import vllm
from vllm import utils
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from ascend_kv.pipe import config as pipe_config
from ascend_kv.vllm_support import connector_config

for package in ("common", "launchers", "openai"):  # it moves between releases
    with suppress(ModuleNotFoundError):
        cli_args = import_module(f"vllm.entrypoints.{package}.cli_args")
        break

if vllm.__version__ == "0.9.1":
    current_platform.device_type = "cpu"  # it finds no device, and its parser wants one
    PARSER = cli_args.make_arg_parser(utils.FlexibleArgumentParser())
    PARSER.add_argument("model_tag")
else:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    PARSER = cli_args.make_arg_parser(FlexibleArgumentParser())


def read(arguments):
    parsed = PARSER.parse_args(arguments)
    cli_args.validate_parsed_serve_args(parsed)
    parsed.model = "."  # the real one is on the fleet's hosts
    engine = AsyncEngineArgs.from_cli_args(parsed)
    transfer = engine.kv_transfer_config
    if transfer.kv_connector == "MultiConnector":
        transfer, *_ = (type(transfer)(**each) for each in transfer.kv_connector_extra_config["connectors"])
    if transfer.kv_connector == "AscendPipeConnector":
        ours = pipe_config.read(transfer)[0]
    else:
        ours = connector_config.read(transfer, 0)
    return {
        "port": parsed.port,
        "workers": engine.tensor_parallel_size * getattr(engine, "prefill_context_parallel_size", 1),
        "dcp": getattr(engine, "decode_context_parallel_size", 1),
        "rank": getattr(engine, "data_parallel_rank", None),
        "produces": transfer.is_kv_producer,
        "registered_port": ours.http_port,
    }


if __name__ == "__main__":
    commands = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([read(command) for command in commands]))
