"""Code that runs inside a vLLM environment. pytest itself imports none of it."""
