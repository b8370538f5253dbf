# Written by `ascend-kv deploy`. Change the topology file, not this one.
apiVersion: v1
kind: Service
metadata:
  name: qwen-1p1d
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  selector:
    app.kubernetes.io/instance: qwen-1p1d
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
  name: qwen-1p1d-register
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: qwen-1p1d
    app.kubernetes.io/component: proxy
  ports:
  - name: register
    port: 8001
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen-1p1d-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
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
      app.kubernetes.io/instance: qwen-1p1d
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: qwen-1p1d
        app.kubernetes.io/component: proxy
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
      - name: proxy
        image: ascend-kv:v0.23.0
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
          secretName: qwen-1p1d
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/instance: qwen-1p1d
            app.kubernetes.io/component: proxy
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: qwen-1p1d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of qwen-1p1d's prefill side.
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "qwen-1p1d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    serve 7100 0 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: qwen-1p1d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  replicas: 1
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
          app.kubernetes.io/instance: qwen-1p1d
          app.kubernetes.io/component: prefill
        annotations:
          ascend-kv/script-sha256: b253f9cff7205cbe7b4a2fa60bf920a2f8e99f4bfc11e8ef6e3b67a46c2978aa
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:v0.23.0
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
              huawei.com/Ascend910: 1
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
            mountPath: /models/Qwen2.5-7B-Instruct
            readOnly: true
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: qwen-1p1d-prefill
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
            path: /models/Qwen2.5-7B-Instruct
            type: Directory
        - name: secret
          secret:
            secretName: qwen-1p1d
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: qwen-1p1d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of qwen-1p1d's decode side.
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"datadist_mode": "auto", "proxy_ip": "qwen-1p1d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    serve 7200 0 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: qwen-1p1d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  replicas: 1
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
          app.kubernetes.io/instance: qwen-1p1d
          app.kubernetes.io/component: decode
        annotations:
          ascend-kv/script-sha256: "2a0375a39e0d800c4c4835bec740a744ffff4f480a0eb13470db0ab610c6183f"
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:v0.23.0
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
              huawei.com/Ascend910: 1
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
            mountPath: /models/Qwen2.5-7B-Instruct
            readOnly: true
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: qwen-1p1d-decode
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
            path: /models/Qwen2.5-7B-Instruct
            type: Directory
        - name: secret
          secret:
            secretName: qwen-1p1d
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: qwen-1p1d-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: qwen-1p1d
      app.kubernetes.io/component: proxy
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: qwen-1p1d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: qwen-1p1d
      app.kubernetes.io/component: prefill
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: qwen-1p1d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: qwen-1p1d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: qwen-1p1d
      app.kubernetes.io/component: decode
