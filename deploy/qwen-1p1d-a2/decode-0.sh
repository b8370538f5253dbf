#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Decode instance 0 of qwen-1p1d. Run it on 192.0.2.1.
set -euo pipefail

if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
  export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
  if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
    echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
    exit 2
  fi
fi

export VLLM_HOST_IP=192.0.2.1
export GLOO_SOCKET_IFNAME=eth0
export HCCL_IF_IP=192.0.2.1
export HCCL_SOCKET_IFNAME=eth0
export TP_SOCKET_IFNAME=eth0
export OMP_PROC_BIND=false
export OMP_NUM_THREADS=10
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export TASK_QUEUE_ENABLE=1

serve() {
  local port=$1 devices=$2
  shift 2
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec ascend-kv supervise --timeout 120 -- vllm serve /models/Qwen2.5-7B-Instruct \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --tensor-parallel-size 1 \
    --served-model-name qwen \
    --max-model-len 32768 \
    --gpu-memory-utilization 0.9 \
    --seed 1024 \
    --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "192.0.2.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
    "$@"
}

serve 7200 1 "$@"
