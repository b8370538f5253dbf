"""What the connector and weight sync both need to know about vLLM."""
