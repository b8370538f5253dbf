"""The vllm-omni stage connector. docs/omni.md is its manual.

    connector        Omni's interface, and the counters that it reports
    codec            encodes a payload as raw buffers and msgpack
    host_directory   files that tell a host's processes which ticket belongs to a key
    outbox, inbox    sending and receiving by key, through a mailbox

Only `connector` and `plugin` import vllm-omni.
"""
