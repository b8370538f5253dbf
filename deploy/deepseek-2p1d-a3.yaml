# DeepSeek R1 or V3.1 in W8A8 on four Atlas A3: 36 engines and 64 workers. The sizes and flags follow
# vllm-ascend's guide. Never run on hardware. The addresses are examples.
version: 1
name: deepseek-2p1d
model: /models/DeepSeek-R1-w8a8-mtp
hardware: a3
vllm_ascend: 0.23.0
hosts: [192.0.2.1, 192.0.2.2, 192.0.2.3, 192.0.2.4]
interface: eth0

prefill:
  instances: 2
  dp: 2
  tp: 8
  args:
    enforce-eager: true
    max-num-batched-tokens: 16384
    max-num-seqs: 8
    gpu-memory-utilization: 0.9
    additional-config: {enable_shared_expert_dp: true}
  env:
    HCCL_BUFFSIZE: 256
decode:
  dp: 32
  tp: 1
  args:
    max-num-batched-tokens: 256
    max-num-seqs: 40
    gpu-memory-utilization: 0.94
    compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
    additional-config:
      recompute_scheduler_enable: true
      multistream_overlap_shared_expert: true
      finegrained_tp_config: {lmhead_tensor_parallel_size: 16}
  env:
    HCCL_BUFFSIZE: 600

args:
  served-model-name: deepseek
  quantization: ascend
  trust-remote-code: true
  enable-expert-parallel: true
  enable-prefix-caching: false
  max-model-len: 40000
  seed: 1024
  speculative-config: {method: deepseek_mtp, num_speculative_tokens: 1}
env:
  HCCL_OP_EXPANSION_MODE: AIV
connector:
  datadist_mode: auto
