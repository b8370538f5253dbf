# Qwen3-235B-A22B in W8A8 on three Atlas A3: one for prefill and two for decode. The sizes and flags
# follow vllm-ascend's guide. Never run on hardware. The addresses are examples.
version: 1
name: qwen3-235b
model: /models/Qwen3-235B-A22B-w8a8
hardware: a3
vllm_ascend: 0.23.0
hosts: [192.0.2.1, 192.0.2.2, 192.0.2.3]
interface: eth0

prefill:
  dp: 2
  tp: 8
  args:
    enforce-eager: true
    max-num-batched-tokens: 16384
    max-num-seqs: 24
    additional-config: {enable_flashcomm1: true, enable_fused_mc2: 1}
  env:
    HCCL_BUFFSIZE: 512
decode:
  dp: 8
  tp: 4
  args:
    async-scheduling: true
    max-num-batched-tokens: 512
    max-num-seqs: 128
    compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
    additional-config: {enable_flashcomm1: true, enable_fused_mc2: 2, recompute_scheduler_enable: true}
  env:
    HCCL_BUFFSIZE: 1024

args:
  served-model-name: qwen3
  quantization: ascend
  enable-expert-parallel: true
  enable-prefix-caching: false
  max-model-len: 40960
  gpu-memory-utilization: 0.9
env:
  HCCL_OP_EXPANSION_MODE: AIV
  OMP_NUM_THREADS: 1
connector:
  datadist_mode: auto
