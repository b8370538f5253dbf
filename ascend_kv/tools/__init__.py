"""What the commands do: benchmarks, deployment, doctor and the demo."""
