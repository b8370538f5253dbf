#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# Decode instance 0 of deepseek-2p1d, data parallel ranks 16-31. Run it on 192.0.2.4.
set -euo pipefail

if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
  export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
  if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
    echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
    exit 2
  fi
fi

export VLLM_HOST_IP=192.0.2.4
export GLOO_SOCKET_IFNAME=eth0
export HCCL_IF_IP=192.0.2.4
export HCCL_SOCKET_IFNAME=eth0
export TP_SOCKET_IFNAME=eth0
export OMP_PROC_BIND=false
export OMP_NUM_THREADS=10
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export TASK_QUEUE_ENABLE=1
export HCCL_OP_EXPANSION_MODE=AIV
export HCCL_BUFFSIZE=600

serve() {
  local port=$1 rank=$2 devices=$3
  shift 3
  export ASCEND_RT_VISIBLE_DEVICES=$devices
  exec vllm serve /models/DeepSeek-R1-w8a8-mtp \
    --host "$VLLM_HOST_IP" \
    --port "$port" \
    --data-parallel-size 32 \
    --data-parallel-rank "$rank" \
    --data-parallel-address 192.0.2.3 \
    --data-parallel-rpc-port 7216 \
    --tensor-parallel-size 1 \
    --served-model-name deepseek \
    --quantization ascend \
    --trust-remote-code \
    --enable-expert-parallel \
    --no-enable-prefix-caching \
    --max-model-len 40000 \
    --seed 1024 \
    --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 1}' \
    --max-num-batched-tokens 256 \
    --max-num-seqs 40 \
    --gpu-memory-utilization 0.94 \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
    --additional-config '{"recompute_scheduler_enable": true, "multistream_overlap_shared_expert": true, "finegrained_tp_config": {"lmhead_tensor_parallel_size": 16}}' \
    --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "192.0.2.1", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
    "$@"
}

# The ranks step together, so when one ends the others are stopped. They share one
# supervisor, which on SIGTERM stops none of them until all have finished their work.
ranks() {
  trap 'exit 0' TERM
  trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
  serve 7200 16 0 "$@" &
  serve 7201 17 1 "$@" &
  serve 7202 18 2 "$@" &
  serve 7203 19 3 "$@" &
  serve 7204 20 4 "$@" &
  serve 7205 21 5 "$@" &
  serve 7206 22 6 "$@" &
  serve 7207 23 7 "$@" &
  serve 7208 24 8 "$@" &
  serve 7209 25 9 "$@" &
  serve 7210 26 10 "$@" &
  serve 7211 27 11 "$@" &
  serve 7212 28 12 "$@" &
  serve 7213 29 13 "$@" &
  serve 7214 30 14 "$@" &
  serve 7215 31 15 "$@" &
  wait -n
}

exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
