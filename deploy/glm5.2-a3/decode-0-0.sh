#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Decode instance 0 of glm5, data parallel ranks 0-1. Run it on 192.0.2.3.
set -euo pipefail

if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
  export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
  if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
    echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
    exit 2
  fi
fi

export VLLM_HOST_IP=192.0.2.3
export GLOO_SOCKET_IFNAME=eth0
export HCCL_IF_IP=192.0.2.3
export HCCL_SOCKET_IFNAME=eth0
export TP_SOCKET_IFNAME=eth0
export OMP_PROC_BIND=false
export OMP_NUM_THREADS=10
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export TASK_QUEUE_ENABLE=1
export VLLM_USE_V2_MODEL_RUNNER=1
export VLLM_KV_CACHE_LAYOUT=HND
export VLLM_ENGINE_READY_TIMEOUT_S=1800
export HCCL_OP_EXPANSION_MODE=AIV
export HCCL_CONNECT_TIMEOUT=1800
export HCCL_EXEC_TIMEOUT=3600
export ACL_OP_INIT_MODE=1
export HCCL_BUFFSIZE=1024

serve() {
  local port=$1 rank=$2 devices=$3
  shift 3
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec vllm serve /models/GLM-5.2-w8a8c8 \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --data-parallel-size 4 \
    --data-parallel-rank "$rank" \
    --data-parallel-address 192.0.2.3 \
    --data-parallel-rpc-port 7202 \
    --tensor-parallel-size 8 \
    --decode-context-parallel-size 8 \
    --served-model-name glm5 \
    --quantization ascend \
    --trust-remote-code \
    --enable-expert-parallel \
    --enable-prefix-caching \
    --async-scheduling \
    --kv-cache-dtype int8 \
    --attention-config '{"indexer_kv_dtype": "int8"}' \
    --cp-kv-cache-interleave-size 128 \
    --max-model-len 1048576 \
    --gpu-memory-utilization 0.92 \
    --seed 1024 \
    --enable-auto-tool-choice \
    --tool-call-parser glm47 \
    --reasoning-parser glm47 \
    --max-num-batched-tokens 288 \
    --max-num-seqs 48 \
    --speculative-config '{"method": "mtp", "num_speculative_tokens": 5, "enforce_eager": true}' \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
    --additional-config '{"enable_fused_mc2": 2, "enable_shared_expert_dp": true, "scheduler_config": {"recompute_scheduler_enable": true}}' \
    --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "192.0.2.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
    "$@"
}

# The ranks step together, so when one ends the others are stopped. They share one
# supervisor, which on SIGTERM stops none of them until all have finished their work.
ranks() {
  trap 'exit 0' TERM
  trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
  serve 7200 0 0,1,2,3,4,5,6,7 "$@" &
  serve 7201 1 8,9,10,11,12,13,14,15 "$@" &
  wait -n
}

exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
