"""KV cache transfer for disaggregated vLLM."""
