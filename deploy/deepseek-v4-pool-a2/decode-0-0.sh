#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Decode instance 0 of deepseek-v4, data parallel ranks 0-7. Run it on 192.0.2.3.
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
export HCCL_INTRA_ROCE_ENABLE=1
export HCCL_EXEC_TIMEOUT=3600
export MMC_LOCAL_CONFIG_PATH=/etc/memcache/mmc-local.conf
export PYTHONHASHSEED=0
export HCCL_BUFFSIZE=1800
export LD_LIBRARY_PATH=/usr/local/memcache_hybrid/lib"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

serve() {
  local port=$1 rank=$2 devices=$3
  shift 3
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec vllm serve /models/DeepSeek-V4-Flash-0731-w8a8 \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --data-parallel-size 16 \
    --data-parallel-rank "$rank" \
    --data-parallel-address 192.0.2.3 \
    --data-parallel-rpc-port 7208 \
    --tensor-parallel-size 1 \
    --served-model-name dsv4 \
    --quantization ascend \
    --trust-remote-code \
    --enable-expert-parallel \
    --enable-prefix-caching \
    --no-disable-hybrid-kv-cache-manager \
    --block-size 32 \
    --attention-config '{"indexer_kv_dtype": "int8"}' \
    --max-model-len 262144 \
    --gpu-memory-utilization 0.95 \
    --seed 1024 \
    --tokenizer-mode deepseek_v4 \
    --enable-auto-tool-choice \
    --tool-call-parser deepseek_v4 \
    --reasoning-parser deepseek_v4 \
    --async-scheduling \
    --max-num-batched-tokens 720 \
    --max-num-seqs 42 \
    --speculative-config '{"method": "dspark", "num_speculative_tokens": 5}' \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
    --additional-config '{"enable_cpu_binding": true, "multistream_overlap_shared_expert": true, "scheduler_config": {"recompute_scheduler_enable": true}}' \
    --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"connectors": [{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "192.0.2.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}, {"kv_connector": "AscendStoreConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"backend": "memcache", "use_layerwise": false, "enable_lookup": true, "lookup_rpc_port": '"$port"'}}]}, "kv_load_failure_policy": "fail"}' \
    "$@"
}

# The ranks step together, so when one ends the others are stopped. They share one
# supervisor, which on SIGTERM stops none of them until all have finished their work.
ranks() {
  trap 'exit 0' TERM
  trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
  serve 7200 0 0 "$@" &
  serve 7201 1 1 "$@" &
  serve 7202 2 2 "$@" &
  serve 7203 3 3 "$@" &
  serve 7204 4 4 "$@" &
  serve 7205 5 5 "$@" &
  serve 7206 6 6 "$@" &
  serve 7207 7 7 "$@" &
  wait -n
}

exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
