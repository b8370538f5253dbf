# GLM-5.2 in W8A8C8 on four Atlas A3, with decode context parallelism on both sides. The flags and the
# decoder's sizes follow vllm-ascend's guide. Its prefill engine spans two hosts as two pipeline stages; here
# those are two data parallel ranks that share the experts, so lower max-model-len if memory is short.
# Never run on hardware. The addresses are examples.
version: 1
name: glm5
model: /models/GLM-5.2-w8a8c8
hardware: a3
vllm_ascend: 0.35.0rc1
hosts: [192.0.2.1, 192.0.2.2, 192.0.2.3, 192.0.2.4]
interface: eth0

prefill:
  dp: 2
  tp: 16
  dcp: 16
  args:
    enforce-eager: true
    max-num-batched-tokens: 16384
    max-num-seqs: 64
    speculative-config: {method: mtp, num_speculative_tokens: 1, enforce_eager: true}
    additional-config: {enable_fused_mc2: 2, enable_flashcomm1: true, enable_shared_expert_dp: true}
  env:
    HCCL_BUFFSIZE: 512
decode:
  dp: 4
  tp: 8
  dcp: 8
  args:
    max-num-batched-tokens: 288
    max-num-seqs: 48
    speculative-config: {method: mtp, num_speculative_tokens: 5, enforce_eager: true}
    compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
    additional-config:
      enable_fused_mc2: 2
      enable_shared_expert_dp: true
      scheduler_config: {recompute_scheduler_enable: true}
  env:
    HCCL_BUFFSIZE: 1024

args:
  served-model-name: glm5
  quantization: ascend
  trust-remote-code: true
  enable-expert-parallel: true
  enable-prefix-caching: true
  async-scheduling: true
  kv-cache-dtype: int8
  attention-config: {indexer_kv_dtype: int8}
  cp-kv-cache-interleave-size: 128
  max-model-len: 1048576
  gpu-memory-utilization: 0.92
  seed: 1024
  enable-auto-tool-choice: true
  tool-call-parser: glm47
  reasoning-parser: glm47
env:
  VLLM_USE_V2_MODEL_RUNNER: 1
  VLLM_KV_CACHE_LAYOUT: HND
  VLLM_ENGINE_READY_TIMEOUT_S: 1800
  HCCL_OP_EXPANSION_MODE: AIV
  HCCL_CONNECT_TIMEOUT: 1800
  HCCL_EXEC_TIMEOUT: 3600
  ACL_OP_INIT_MODE: 1
connector:
  datadist_mode: auto
