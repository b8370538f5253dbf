"""Tests inside the real vllm-ascend, on a CPU. docs/testing.md says what they show.

releases   which releases, and how their environments are built
setups     which models and settings
npu/       the stand-in for an NPU, with its operators
inside/    engines and tiny models, in a release's environment
"""
