"""Weight sync for vLLM. docs/weights.md is its manual.

    buckets              a version's description, and how its tensors are cut into buckets
    publisher, reader    a mailbox's two sides: the trainer's and a worker's
    folder               safetensors files as named tensors
    engine, trainer      vLLM's two plug-in classes
    update               the steps that change a live engine's weights
    push, areal          those steps over vLLM's routes, and behind AReaL's

Only `engine`, `trainer` and `areal` import vLLM.
"""
