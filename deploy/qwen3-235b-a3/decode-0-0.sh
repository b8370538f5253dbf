#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Decode instance 0 of qwen3-235b, data parallel ranks 0-3. Run it on 192.0.2.2.
set -euo pipefail

if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
  export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
  if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
    echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
    exit 2
  fi
fi

export VLLM_HOST_IP=192.0.2.2
export GLOO_SOCKET_IFNAME=eth0
export HCCL_IF_IP=192.0.2.2
export HCCL_SOCKET_IFNAME=eth0
export TP_SOCKET_IFNAME=eth0
export OMP_PROC_BIND=false
export OMP_NUM_THREADS=1
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export TASK_QUEUE_ENABLE=1
export HCCL_OP_EXPANSION_MODE=AIV
export HCCL_BUFFSIZE=1024

serve() {
  local port=$1 rank=$2 devices=$3
  shift 3
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec vllm serve /models/Qwen3-235B-A22B-w8a8 \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --data-parallel-size 8 \
    --data-parallel-rank "$rank" \
    --data-parallel-address 192.0.2.2 \
    --data-parallel-rpc-port 7204 \
    --tensor-parallel-size 4 \
    --served-model-name qwen3 \
    --quantization ascend \
    --enable-expert-parallel \
    --no-enable-prefix-caching \
    --max-model-len 40960 \
    --gpu-memory-utilization 0.9 \
    --async-scheduling \
    --max-num-batched-tokens 512 \
    --max-num-seqs 128 \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
    --additional-config '{"enable_flashcomm1": true, "enable_fused_mc2": 2, "recompute_scheduler_enable": true}' \
    --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "192.0.2.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
    "$@"
}

# The ranks step together, so when one ends the others are stopped. They share one
# supervisor, which on SIGTERM stops none of them until all have finished their work.
ranks() {
  trap 'exit 0' TERM
  trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
  serve 7200 0 0,1,2,3 "$@" &
  serve 7201 1 4,5,6,7 "$@" &
  serve 7202 2 8,9,10,11 "$@" &
  serve 7203 3 12,13,14,15 "$@" &
  wait -n
}

exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
