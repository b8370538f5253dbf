"""The vllm-omni stage connector. docs/omni.md is its manual.

    connector        Omni's interface, and the figures that it reports
    codec            payloads as raw parts and a msgpack skeleton
    shelf            notes that tell a host's processes which ticket belongs to a key
    outbox, inbox    a mailbox's two sides, by key

Only `connector` and `plugin` import vllm-omni.
"""
