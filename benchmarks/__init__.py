"""Benchmarks of ascend_kv, alone and against other libraries. docs/performance.md has the commands."""
