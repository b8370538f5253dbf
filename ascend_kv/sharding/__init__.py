"""What the bytes of a KV cache mean, and which rank reads which. Nothing here imports vLLM."""
