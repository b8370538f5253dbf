# Two prefill and two decode engines on this machine's CPU. It needs a CPU build of vLLM, and 9 GiB.
version: 1
name: cpu-2p2d
model: HuggingFaceTB/SmolLM2-135M-Instruct
hardware: cpu
hosts: [127.0.0.1]

prefill:
  instances: 2
decode:
  instances: 2

args:
  dtype: float32
  enforce-eager: true
  block-size: 32
  max-model-len: 1024
  max-num-seqs: 8
  kv-cache-memory-bytes: 268435456
  generation-config: vllm
env:
  OMP_NUM_THREADS: 1
  TORCHDYNAMO_DISABLE: 1  # even an eager engine would compile parts of its sampler
  VLLM_ENABLE_V1_MULTIPROCESSING: 0  # one process fewer for each engine
  VLLM_NO_USAGE_STATS: 1
