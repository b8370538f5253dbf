# DeepSeek-V4-Flash in W8A8 on four Atlas A2, with prefill context parallelism, beside a Memcache KV pool.
# The sizes and flags follow vllm-ascend's guide, which also sets up the pool: start its MetaService first,
# and put mmc-local.conf on every host. Never run on hardware. The addresses and paths are examples.
version: 1
name: deepseek-v4
model: /models/DeepSeek-V4-Flash-0731-w8a8
hardware: a2
vllm_ascend: 0.35.0rc1
hosts: [192.0.2.1, 192.0.2.2, 192.0.2.3, 192.0.2.4]
interface: eth0

prefill:
  dp: 2
  pcp: 8
  args:
    enforce-eager: true
    max-num-batched-tokens: 8192
    max-num-seqs: 16
    speculative-config: {method: dspark, num_speculative_tokens: 5, enforce_eager: true}
    additional-config: {enable_cpu_binding: true}
  env:
    HCCL_BUFFSIZE: 1200
    HCCL_CONNECT_TIMEOUT: 6000
  other_connectors:
    - kv_connector: AscendStoreConnector
      kv_connector_extra_config: {backend: memcache, use_layerwise: false}
decode:
  dp: 16
  args:
    async-scheduling: true
    max-num-batched-tokens: 720
    max-num-seqs: 42
    speculative-config: {method: dspark, num_speculative_tokens: 5}
    compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
    additional-config:
      enable_cpu_binding: true
      multistream_overlap_shared_expert: true
      scheduler_config: {recompute_scheduler_enable: true}
  env:
    HCCL_BUFFSIZE: 1800
  other_connectors:
    - kv_connector: AscendStoreConnector
      kv_connector_extra_config: {backend: memcache, use_layerwise: false, enable_lookup: true}

args:
  served-model-name: dsv4
  quantization: ascend
  trust-remote-code: true
  enable-expert-parallel: true
  enable-prefix-caching: true
  disable-hybrid-kv-cache-manager: false
  block-size: 32
  attention-config: {indexer_kv_dtype: int8}
  max-model-len: 262144
  gpu-memory-utilization: 0.95
  seed: 1024
  tokenizer-mode: deepseek_v4
  enable-auto-tool-choice: true
  tool-call-parser: deepseek_v4
  reasoning-parser: deepseek_v4
env:
  VLLM_USE_V2_MODEL_RUNNER: 1
  HCCL_INTRA_ROCE_ENABLE: 1
  HCCL_EXEC_TIMEOUT: 3600
  MMC_LOCAL_CONFIG_PATH: /etc/memcache/mmc-local.conf
  PYTHONHASHSEED: 0  # so that every engine names a prefix alike
prepend_path:
  LD_LIBRARY_PATH: /usr/local/memcache_hybrid/lib
connector:
  datadist_mode: auto
kv_load_failure_policy: fail
