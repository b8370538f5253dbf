#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Decode instance 1 of cpu-2p2d. Run it on 127.0.0.1.
set -euo pipefail

if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
  export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
  if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
    echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
    exit 2
  fi
fi

export VLLM_HOST_IP=127.0.0.1
export GLOO_SOCKET_IFNAME=lo
export VLLM_TARGET_DEVICE=cpu
export VLLM_CPU_OMP_THREADS_BIND=nobind
export OMP_NUM_THREADS=1
export TORCHDYNAMO_DISABLE=1
export VLLM_ENABLE_V1_MULTIPROCESSING=0
export VLLM_NO_USAGE_STATS=1

serve() {
  local port=$1
  shift 1
  exec ascend-kv supervise --timeout 120 -- vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --tensor-parallel-size 1 \
    --dtype float32 \
    --enforce-eager \
    --block-size 32 \
    --max-model-len 1024 \
    --max-num-seqs 8 \
    --kv-cache-memory-bytes 268435456 \
    --generation-config vllm \
    --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"proxy_ip": "127.0.0.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
    "$@"
}

serve 7201 "$@"
