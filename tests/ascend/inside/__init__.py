"""Code that runs inside a vllm-ascend environment. pytest itself imports none of it."""
