"""The adapters for vLLM's V0 engine: a tensor pipe, and what is built on it."""
