# Written by `ascend-kv deploy`. Change the topology file, not this one.
apiVersion: v1
kind: Service
metadata:
  name: deepseek-2p1d
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
spec:
  selector:
    app.kubernetes.io/instance: deepseek-2p1d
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
  name: deepseek-2p1d-register
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: deepseek-2p1d
    app.kubernetes.io/component: proxy
  ports:
  - name: register
    port: 8001
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: deepseek-2p1d-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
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
      app.kubernetes.io/instance: deepseek-2p1d
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: deepseek-2p1d
        app.kubernetes.io/component: proxy
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
      - name: proxy
        image: ascend-kv:v0.23.0-a3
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
          secretName: deepseek-2p1d
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/instance: deepseek-2p1d
            app.kubernetes.io/component: proxy
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: deepseek-2p1d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of deepseek-2p1d's prefill side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    set +eu
    source /usr/local/Ascend/ascend-toolkit/set_env.sh
    source /usr/local/Ascend/nnal/atb/set_env.sh
    set -eu

    export VLLM_HOST_IP="$HOST_IP"
    export GLOO_SOCKET_IFNAME=eth0
    export HCCL_IF_IP="$HOST_IP"
    export HCCL_SOCKET_IFNAME=eth0
    export TP_SOCKET_IFNAME=eth0
    export OMP_PROC_BIND=false
    export OMP_NUM_THREADS=10
    export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
    export TASK_QUEUE_ENABLE=1
    export HCCL_OP_EXPANSION_MODE=AIV
    export HCCL_BUFFSIZE=256

    serve() {
      local port=$1 rank=$2 devices=$3
      shift 3
      export ASCEND_RT_VISIBLE_DEVICES=$devices
      exec vllm serve /models/DeepSeek-R1-w8a8-mtp \
        --host "$VLLM_HOST_IP" \
        --port "$port" \
        --data-parallel-size 2 \
        --data-parallel-rank "$rank" \
        --data-parallel-address "$HOST_IP" \
        --data-parallel-rpc-port 7102 \
        --tensor-parallel-size 8 \
        --served-model-name deepseek \
        --quantization ascend \
        --trust-remote-code \
        --enable-expert-parallel \
        --no-enable-prefix-caching \
        --max-model-len 40000 \
        --seed 1024 \
        --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 1}' \
        --enforce-eager \
        --max-num-batched-tokens 16384 \
        --max-num-seqs 8 \
        --gpu-memory-utilization 0.9 \
        --additional-config '{"enable_shared_expert_dp": true}' \
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "deepseek-2p1d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    # The ranks step together, so when one ends the others are stopped. They share one
    # supervisor, which on SIGTERM stops none of them until all have finished their work.
    ranks() {
      trap 'exit 0' TERM
      trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
      serve 7100 0 0,1,2,3,4,5,6,7 "$@" &
      serve 7101 1 8,9,10,11,12,13,14,15 "$@" &
      wait -n
    }

    exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-2p1d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
spec:
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: 0
      maxUnavailable: 1
  leaderWorkerTemplate:
    size: 1
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/instance: deepseek-2p1d
          app.kubernetes.io/component: prefill
        annotations:
          ascend-kv/script-sha256: d9bac6a068a0e971542edbcd2457427827a20ddf6af08e86a4a34286e187c605
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:v0.23.0-a3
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
              huawei.com/Ascend910: 16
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
            mountPath: /models/DeepSeek-R1-w8a8-mtp
            readOnly: true
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: deepseek-2p1d-prefill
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
            path: /models/DeepSeek-R1-w8a8-mtp
            type: Directory
        - name: secret
          secret:
            secretName: deepseek-2p1d
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: deepseek-2p1d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of deepseek-2p1d's decode side.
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
        --data-parallel-address "$leader" \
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "deepseek-2p1d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    # The ranks step together, so when one ends the others are stopped. They share one
    # supervisor, which on SIGTERM stops none of them until all have finished their work.
    ranks() {
      trap 'exit 0' TERM
      trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT
      serve 7200 $((LWS_WORKER_INDEX * 16 + 0)) 0 "$@" &
      serve 7201 $((LWS_WORKER_INDEX * 16 + 1)) 1 "$@" &
      serve 7202 $((LWS_WORKER_INDEX * 16 + 2)) 2 "$@" &
      serve 7203 $((LWS_WORKER_INDEX * 16 + 3)) 3 "$@" &
      serve 7204 $((LWS_WORKER_INDEX * 16 + 4)) 4 "$@" &
      serve 7205 $((LWS_WORKER_INDEX * 16 + 5)) 5 "$@" &
      serve 7206 $((LWS_WORKER_INDEX * 16 + 6)) 6 "$@" &
      serve 7207 $((LWS_WORKER_INDEX * 16 + 7)) 7 "$@" &
      serve 7208 $((LWS_WORKER_INDEX * 16 + 8)) 8 "$@" &
      serve 7209 $((LWS_WORKER_INDEX * 16 + 9)) 9 "$@" &
      serve 7210 $((LWS_WORKER_INDEX * 16 + 10)) 10 "$@" &
      serve 7211 $((LWS_WORKER_INDEX * 16 + 11)) 11 "$@" &
      serve 7212 $((LWS_WORKER_INDEX * 16 + 12)) 12 "$@" &
      serve 7213 $((LWS_WORKER_INDEX * 16 + 13)) 13 "$@" &
      serve 7214 $((LWS_WORKER_INDEX * 16 + 14)) 14 "$@" &
      serve 7215 $((LWS_WORKER_INDEX * 16 + 15)) 15 "$@" &
      wait -n
    }

    exec ascend-kv supervise --timeout 120 -- bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-2p1d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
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
          app.kubernetes.io/instance: deepseek-2p1d
          app.kubernetes.io/component: decode
        annotations:
          ascend-kv/script-sha256: "5b29b90f77fa46536b5fa15eab0088cd4fa976ed0949786692acf91ecce9ad53"
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:v0.23.0-a3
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
              huawei.com/Ascend910: 16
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
            mountPath: /models/DeepSeek-R1-w8a8-mtp
            readOnly: true
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: deepseek-2p1d-decode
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
            path: /models/DeepSeek-R1-w8a8-mtp
            type: Directory
        - name: secret
          secret:
            secretName: deepseek-2p1d
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-2p1d-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-2p1d
      app.kubernetes.io/component: proxy
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-2p1d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-2p1d
      app.kubernetes.io/component: prefill
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-2p1d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: deepseek-2p1d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: deepseek-2p1d
      app.kubernetes.io/component: decode
