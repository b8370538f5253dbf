# Written by `ascend-kv deploy`. Change the topology file, not this one.
apiVersion: v1
kind: Service
metadata:
  name: cpu-2p2d
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
spec:
  selector:
    app.kubernetes.io/instance: cpu-2p2d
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
  name: cpu-2p2d-register
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: cpu-2p2d
    app.kubernetes.io/component: proxy
  ports:
  - name: register
    port: 8001
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cpu-2p2d-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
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
      app.kubernetes.io/instance: cpu-2p2d
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: cpu-2p2d
        app.kubernetes.io/component: proxy
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
      - name: proxy
        image: ascend-kv:cpu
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
          secretName: cpu-2p2d
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/instance: cpu-2p2d
            app.kubernetes.io/component: proxy
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cpu-2p2d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of cpu-2p2d's prefill side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    export VLLM_HOST_IP="$HOST_IP"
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"proxy_ip": "cpu-2p2d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    serve 7100 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: cpu-2p2d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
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
          app.kubernetes.io/instance: cpu-2p2d
          app.kubernetes.io/component: prefill
        annotations:
          ascend-kv/script-sha256: "0d078495f1f8ba34f930cbdba9f9e287b58013025315e384c71fa153fa81a05c"
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:cpu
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
          volumeMounts:
          - name: scripts
            mountPath: /etc/ascend-kv/scripts
            readOnly: true
          - name: shm
            mountPath: /dev/shm
            readOnly: false
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: cpu-2p2d-prefill
        - name: shm
          emptyDir:
            medium: Memory
        - name: secret
          secret:
            secretName: cpu-2p2d
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cpu-2p2d-prefill-s1
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of cpu-2p2d's prefill side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    export VLLM_HOST_IP="$HOST_IP"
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"proxy_ip": "cpu-2p2d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    serve 7101 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: cpu-2p2d-prefill-s1
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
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
          app.kubernetes.io/instance: cpu-2p2d
          app.kubernetes.io/component: prefill
        annotations:
          ascend-kv/script-sha256: "96926c075e6e815e4548ccb11c540687f535abd164caa859e5d4f445685773b1"
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:cpu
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
            containerPort: 7101
            hostPort: 7101
            protocol: TCP
          startupProbe:
            httpGet:
              path: /health
              port: 7101
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: 7101
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet:
              path: /health
              port: 7101
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
          - name: scripts
            mountPath: /etc/ascend-kv/scripts
            readOnly: true
          - name: shm
            mountPath: /dev/shm
            readOnly: false
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: cpu-2p2d-prefill-s1
        - name: shm
          emptyDir:
            medium: Memory
        - name: secret
          secret:
            secretName: cpu-2p2d
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cpu-2p2d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of cpu-2p2d's decode side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    export VLLM_HOST_IP="$HOST_IP"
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"proxy_ip": "cpu-2p2d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    serve 7200 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: cpu-2p2d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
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
          app.kubernetes.io/instance: cpu-2p2d
          app.kubernetes.io/component: decode
        annotations:
          ascend-kv/script-sha256: "37bbec8abce47804572eb29d6dac1cff58ae02f1ccff2f7c9cc76d5e5a4a06f4"
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:cpu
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
          volumeMounts:
          - name: scripts
            mountPath: /etc/ascend-kv/scripts
            readOnly: true
          - name: shm
            mountPath: /dev/shm
            readOnly: false
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: cpu-2p2d-decode
        - name: shm
          emptyDir:
            medium: Memory
        - name: secret
          secret:
            secretName: cpu-2p2d
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cpu-2p2d-decode-s1
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
data:
  serve.sh: |
    #!/usr/bin/env bash
    # Written by `ascend-kv deploy`. Change the topology file, not this one.
    # One pod of cpu-2p2d's decode side.
    set -euo pipefail

    trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle

    export VLLM_HOST_IP="$HOST_IP"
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
        --kv-transfer-config '{"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"proxy_ip": "cpu-2p2d-register.default.svc", "proxy_port": 8001, "port_range": "7300-7499", "http_port": '"$port"'}}' \
        "$@"
    }

    serve 7201 "$@"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: cpu-2p2d-decode-s1
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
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
          app.kubernetes.io/instance: cpu-2p2d
          app.kubernetes.io/component: decode
        annotations:
          ascend-kv/script-sha256: f1f9fbe356a30c015f8fd76764673c09d5a62adb704454df6a9461f86084b712
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 180
        enableServiceLinks: false
        containers:
        - name: vllm
          image: ascend-kv:cpu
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
            containerPort: 7201
            hostPort: 7201
            protocol: TCP
          startupProbe:
            httpGet:
              path: /health
              port: 7201
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: 7201
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet:
              path: /health
              port: 7201
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
          - name: scripts
            mountPath: /etc/ascend-kv/scripts
            readOnly: true
          - name: shm
            mountPath: /dev/shm
            readOnly: false
          - name: secret
            mountPath: /etc/ascend-kv/secret
            readOnly: true
        volumes:
        - name: scripts
          configMap:
            name: cpu-2p2d-decode-s1
        - name: shm
          emptyDir:
            medium: Memory
        - name: secret
          secret:
            secretName: cpu-2p2d
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cpu-2p2d-proxy
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: cpu-2p2d
      app.kubernetes.io/component: proxy
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cpu-2p2d-prefill
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: cpu-2p2d
      app.kubernetes.io/component: prefill
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cpu-2p2d-decode
  namespace: default
  labels:
    app.kubernetes.io/instance: cpu-2p2d
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: cpu-2p2d
      app.kubernetes.io/component: decode
