"""Weight sync for vLLM. docs/weights.md is its manual.

    buckets              a version's manifest, and how its tensors are split into buckets
    publisher, reader    the trainer's side and a worker's side of a transfer
    folder               safetensors files as named tensors
    engine, trainer      vLLM's two plug-in classes
    update               the steps that change a live engine's weights
    push, areal          those steps as a client of vLLM's routes, and as a server of AReaL's

Only `engine`, `trainer` and `areal` import vLLM.
"""
