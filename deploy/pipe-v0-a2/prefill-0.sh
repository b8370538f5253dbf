#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Prefill instance 0 of pipe-v0. Run it on 192.0.2.1.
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
export VLLM_USE_V1=0

serve() {
  local port=$1 devices=$2
  shift 2
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec ascend-kv supervise --timeout 120 -- vllm serve /models/DeepSeek-R1-Distill-Qwen-1.5B \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --tensor-parallel-size 2 \
    --served-model-name deepseek \
    --max-model-len 2000 \
    --max-num-batched-tokens 2000 \
    --gpu-memory-utilization 0.8 \
    --seed 1024 \
    --kv-transfer-config '{"kv_connector": "AscendPipeConnector", "kv_role": "kv_producer", "kv_buffer_device": "npu", "kv_port": 7101, "kv_buffer_size": 4000000000.0, "kv_connector_extra_config": {"proxy_ip": "192.0.2.1", "proxy_port": 8001, "prefill_device_ips": ["198.51.100.10", "198.51.100.11"], "decode_device_ips": ["198.51.100.20", "198.51.100.21"], "llmdatadist_comm_port": 7300, "http_port": '"$port"'}}' \
    "$@"
}

serve 7100 0,1 "$@"
