# Written by `ascend-kv deploy`. Change the topology file, not this one.
apiVersion: v1
kind: Service
metadata:
  name: deepseek-v4
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  selector:
    app.kubernetes.io/instance: deepseek-v4
    app.kubernetes.io/component: proxy
  ports:
  - name: http
    port: 8000
  - name: register
    port: 8001
---
apiVersion: v1
kind: Service
metadata:
  name: deepseek-v4-register
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: deepseek-v4
    app.kubernetes.io/component: proxy
  ports:
  - name: register
    port: 8001
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: deepseek-v4-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 30
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-v4
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: deepseek-v4
        app.kubernetes.io/component: proxy
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
      - name: proxy
        image: ascend-kv:v0.35.0rc1
        command:
        - ascend-kv
        - proxy
        - --host
        - "0.0.0.0"
        - --port
        - "8000"
        - --register-port
        - "8001"
        env:
        - name: TORCH_DEVICE_BACKEND_AUTOLOAD
          value: "0"
        - name: ASCEND_KV_SECRET_FILE
          value: /etc/ascend-kv/secret/secret
        ports:
        - name: http
          containerPort: 8000
        - name: register
          containerPort: 8001
        readinessProbe:
          httpGet:
            path: /readiness
            port: 8000
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 3
        livenessProbe:
          httpGet:
            path: /health
            port: 8000
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "10"
        volumeMounts:
        - name: secret
          mountPath: /etc/ascend-kv/secret
          readOnly: true
      volumes:
      - name: secret
        secret:
          secretName: deepseek-v4
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/instance: deepseek-v4
            app.kubernetes.io/component: proxy
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: deepseek-v4-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of deepseek-v4's prefill side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    set +eu
    source /usr/local/Ascend/ascend-toolkit/set_env.sh
    source /usr/local/Ascend/nnal/atb/set_env.sh
    set -eu

    # The leader's name resolves only some seconds after its pod has started.
    for _ in {1..120}; do
      read -r leader _ < <(getent ahostsv4 "$LWS_LEADER_ADDRESS") && break
      sleep 1
    done
    export leader=${leader:?cannot resolve $LWS_LEADER_ADDRESS}

    export VLLM_HOST_IP="$HOST_IP"
    export GLOO_SOCKET_IFNAME=eth0
    export HCCL_IF_IP="$HOST_IP"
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
        --data-parallel-address "$leader" \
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
        --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"connectors": [{"kv_connector": "AscendKVConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "deepseek-v4-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}, {"kv_connector": "AscendStoreConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"backend": "memcache", "use_layerwise": false, "lookup_rpc_port": '"$port"'}}]}, "kv_load_failure_policy": "fail"}' \
        "$@"
    }

    serve 7100 $((LWS_WORKER_INDEX * 1 + 0)) 0,1,2,3,4,5,6,7 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-v4-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  replicas: 1
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: 0
      maxUnavailable: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/instance: deepseek-v4
          app.kubernetes.io/component: prefill
        annotations:
          ascend-kv/script-sha256: "46a27d970b662ac72ded5ab28035c09bc0347db0db0b5cd219efd1f04e71078e"
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:v0.35.0rc1
          command:
          - bash
          - /etc/ascend-kv/scripts/serve.sh
          env:
          - name: HOST_IP
            valueFrom:
              fieldRef:
                fieldPath: status.hostIP
          - name: ASCEND_KV_SECRET_FILE
            value: /etc/ascend-kv/secret/secret
          ports:
          - name: http
            containerPort: 7100
            hostPort: 7100
            protocol: TCP
          startupProbe:
            httpGet:
              path: /health
              port: 7100
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: 7100
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet:
              path: /health
              port: 7100
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              huawei.com/Ascend910: 8
          volumeMounts:
          - name: scripts
            mountPath: /etc/ascend-kv/scripts
            readOnly: true
          - name: shm
            mountPath: /dev/shm
            readOnly: false
          - name: hccn-conf
            mountPath: /etc/hccn.conf
            readOnly: true
          - name: install-info
            mountPath: /etc/ascend_install.info
            readOnly: true
          - name: dcmi
            mountPath: /usr/local/dcmi
            readOnly: true
          - name: npu-smi
            mountPath: /usr/local/bin/npu-smi
            readOnly: true
          - name: driver-libraries
            mountPath: /usr/local/Ascend/driver/lib64
            readOnly: true
          - name: driver-version
            mountPath: /usr/local/Ascend/driver/version.info
            readOnly: true
          - name: hccn-tool
            mountPath: /usr/local/Ascend/driver/tools/hccn_tool
            readOnly: true
          - name: model
            mountPath: /models/DeepSeek-V4-Flash-0731-w8a8
            readOnly: true
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: deepseek-v4-prefill
        - name: shm
          emptyDir:
            medium: Memory
        - name: hccn-conf
          hostPath:
            path: /etc/hccn.conf
            type: File
        - name: install-info
          hostPath:
            path: /etc/ascend_install.info
            type: File
        - name: dcmi
          hostPath:
            path: /usr/local/dcmi
            type: Directory
        - name: npu-smi
          hostPath:
            path: /usr/local/bin/npu-smi
            type: File
        - name: driver-libraries
          hostPath:
            path: /usr/local/Ascend/driver/lib64
            type: Directory
        - name: driver-version
          hostPath:
            path: /usr/local/Ascend/driver/version.info
            type: File
        - name: hccn-tool
          hostPath:
            path: /usr/local/Ascend/driver/tools/hccn_tool
            type: File
        - name: model
          hostPath:
            path: /models/DeepSeek-V4-Flash-0731-w8a8
            type: Directory
        - name: secret
          secret:
            secretName: deepseek-v4
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: deepseek-v4-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of deepseek-v4's decode side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    set +eu
    source /usr/local/Ascend/ascend-toolkit/set_env.sh
    source /usr/local/Ascend/nnal/atb/set_env.sh
    set -eu

    # The leader's name resolves only some seconds after its pod has started.
    for _ in {1..120}; do
      read -r leader _ < <(getent ahostsv4 "$LWS_LEADER_ADDRESS") && break
      sleep 1
    done
    export leader=${leader:?cannot resolve $LWS_LEADER_ADDRESS}

    export VLLM_HOST_IP="$HOST_IP"
    export GLOO_SOCKET_IFNAME=eth0
    export HCCL_IF_IP="$HOST_IP"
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
        --data-parallel-address "$leader" \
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
        --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"connectors": [{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "deepseek-v4-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}, {"kv_connector": "AscendStoreConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"backend": "memcache", "use_layerwise": false, "enable_lookup": true, "lookup_rpc_port": '"$port"'}}]}, "kv_load_failure_policy": "fail"}' \
        "$@"
    }

    # The ranks step together, so when one ends the others are stopped. They share one
    # supervisor, which on SIGTERM stops none of them until all have finished their work.
    ranks() {
      trap 'exit 0' TERM
      trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
      serve 7200 $((LWS_WORKER_INDEX * 8 + 0)) 0 "$@" &
      serve 7201 $((LWS_WORKER_INDEX * 8 + 1)) 1 "$@" &
      serve 7202 $((LWS_WORKER_INDEX * 8 + 2)) 2 "$@" &
      serve 7203 $((LWS_WORKER_INDEX * 8 + 3)) 3 "$@" &
      serve 7204 $((LWS_WORKER_INDEX * 8 + 4)) 4 "$@" &
      serve 7205 $((LWS_WORKER_INDEX * 8 + 5)) 5 "$@" &
      serve 7206 $((LWS_WORKER_INDEX * 8 + 6)) 6 "$@" &
      serve 7207 $((LWS_WORKER_INDEX * 8 + 7)) 7 "$@" &
      wait -n
    }

    exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-v4-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  replicas: 1
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: 0
      maxUnavailable: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/instance: deepseek-v4
          app.kubernetes.io/component: decode
        annotations:
          ascend-kv/script-sha256: a799c72d889260fdcd7952cfcf1efdf625dc8ac9ba2166a49f63368deeb1393c
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:v0.35.0rc1
          command:
          - bash
          - /etc/ascend-kv/scripts/serve.sh
          env:
          - name: HOST_IP
            valueFrom:
              fieldRef:
                fieldPath: status.hostIP
          - name: ASCEND_KV_SECRET_FILE
            value: /etc/ascend-kv/secret/secret
          ports:
          - name: http
            containerPort: 7200
            hostPort: 7200
            protocol: TCP
          startupProbe:
            httpGet:
              path: /health
              port: 7200
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: 7200
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet:
              path: /health
              port: 7200
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              huawei.com/Ascend910: 8
          volumeMounts:
          - name: scripts
            mountPath: /etc/ascend-kv/scripts
            readOnly: true
          - name: shm
            mountPath: /dev/shm
            readOnly: false
          - name: hccn-conf
            mountPath: /etc/hccn.conf
            readOnly: true
          - name: install-info
            mountPath: /etc/ascend_install.info
            readOnly: true
          - name: dcmi
            mountPath: /usr/local/dcmi
            readOnly: true
          - name: npu-smi
            mountPath: /usr/local/bin/npu-smi
            readOnly: true
          - name: driver-libraries
            mountPath: /usr/local/Ascend/driver/lib64
            readOnly: true
          - name: driver-version
            mountPath: /usr/local/Ascend/driver/version.info
            readOnly: true
          - name: hccn-tool
            mountPath: /usr/local/Ascend/driver/tools/hccn_tool
            readOnly: true
          - name: model
            mountPath: /models/DeepSeek-V4-Flash-0731-w8a8
            readOnly: true
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: deepseek-v4-decode
        - name: shm
          emptyDir:
            medium: Memory
        - name: hccn-conf
          hostPath:
            path: /etc/hccn.conf
            type: File
        - name: install-info
          hostPath:
            path: /etc/ascend_install.info
            type: File
        - name: dcmi
          hostPath:
            path: /usr/local/dcmi
            type: Directory
        - name: npu-smi
          hostPath:
            path: /usr/local/bin/npu-smi
            type: File
        - name: driver-libraries
          hostPath:
            path: /usr/local/Ascend/driver/lib64
            type: Directory
        - name: driver-version
          hostPath:
            path: /usr/local/Ascend/driver/version.info
            type: File
        - name: hccn-tool
          hostPath:
            path: /usr/local/Ascend/driver/tools/hccn_tool
            type: File
        - name: model
          hostPath:
            path: /models/DeepSeek-V4-Flash-0731-w8a8
            type: Directory
        - name: secret
          secret:
            secretName: deepseek-v4
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-v4-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-v4
      app.kubernetes.io/component: proxy
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-v4-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-v4
      app.kubernetes.io/component: prefill
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-v4-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-v4
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-v4
      app.kubernetes.io/component: decode
