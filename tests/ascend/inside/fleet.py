"""A fleet's scripts, on the stand-in NPU."""

from tests.connector.inside import fleet


class Fleet(fleet.Fleet):
    vllm_module = f"{__package__}.vllm_command"
