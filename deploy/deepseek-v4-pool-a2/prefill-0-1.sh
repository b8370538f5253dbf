#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Prefill instance 0 of deepseek-v4, data parallel ranks 1. Run it on 192.0.2.2.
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
export OMP_NUM_THREADS=10
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export TASK_QUEUE_ENABLE=1
export VLLM_USE_V2_MODEL_RUNNER=1
export HCCL_INTRA_ROCE_ENABLE=1
export HCCL_EXEC_TIMEOUT=3600
export MMC_LOCAL_CONFIG_PATH=/etc/memcache/mmc-local.conf
export PYTHONHASHSEED=0
export HCCL_BUFFSIZE=1200
export HCCL_CONNECT_TIMEOUT=6000
export LD_LIBRARY_PATH=/usr/local/memcache_hybrid/lib"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

serve() {
  local port=$1 rank=$2 devices=$3
  shift 3
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec ascend-kv supervise --timeout 120 -- vllm serve /models/DeepSeek-V4-Flash-0731-w8a8 \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --data-parallel-size 2 \
    --data-parallel-rank "$rank" \
    --data-parallel-address 192.0.2.1 \
    --data-parallel-rpc-port 7101 \
    --tensor-parallel-size 1 \
    --prefill-context-parallel-size 8 \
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
    --enforce-eager \
    --max-num-batched-tokens 8192 \
    --max-num-seqs 16 \
    --speculative-config '{"method": "dspark", "num_speculative_tokens": 5, "enforce_eager": true}' \
    --additional-config '{"enable_cpu_binding": true}' \
    --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"connectors": [{"kv_connector": "AscendKVConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "192.0.2.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}, {"kv_connector": "AscendStoreConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"backend": "memcache", "use_layerwise": false, "lookup_rpc_port": '"$port"'}}]}, "kv_load_failure_policy": "fail"}' \
    "$@"
}

serve 7100 1 0,1,2,3,4,5,6,7 "$@"
