# Prometheus alert rules. The proxies of one fleet share a job. See docs/monitoring.md.
# Each proxy counts only its own requests, so counters are summed. Each sees every engine, so states are not.
groups:
  - name: ascend_kv_proxy
    rules:
      - alert: AscendKVNoProxy
        expr: absent(ascend_kv_proxy_active_requests)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No proxy answers Prometheus. Start one, or correct the scrape's targets.

      - alert: AscendKVProxyDown
        expr: (up and on (job) last_over_time(ascend_kv_proxy_active_requests[1d])) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The proxy {{ $labels.instance }} does not answer. Read its log, and restart it.

      - alert: AscendKVRoleNotServing
        expr: max by (job, role) (ascend_kv_proxy_instances{state="serving"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No proxy has a {{ $labels.role }} that serves. Run `ascend-kv status`, and start an engine or end
            its drain.

      - alert: AscendKVRequestsFail
        expr: |
          sum by (job, model) (rate(ascend_kv_proxy_model_requests_total{status=~"5.."}[5m]))
            / sum by (job, model) (rate(ascend_kv_proxy_model_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests for the model {{ $labels.model }} fail. Read `status`
            and `failures` in the proxies' logs.

      # Each proxy rests engines by itself, so a rest is no disagreement.
      - alert: AscendKVProxyLacksEngines
        expr: |
          max by (job, role) (sum without (state) (ascend_kv_proxy_instances{state=~"serving|resting"}))
            - on (job, role) group_right
          sum without (state) (ascend_kv_proxy_instances{state=~"serving|resting"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The proxy {{ $labels.instance }} has {{ $value }} {{ $labels.role }} fewer than another proxy. Check
            that engines register with it, that it reaches them, and its secret.

      - alert: AscendKVProxyStalls
        expr: rate(ascend_kv_proxy_stalled_seconds_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The proxy {{ $labels.instance }} keeps pausing for over a second. Give it more CPU, or add a proxy.

      - alert: AscendKVEngineUnreachable
        expr: max by (job, role, address) (ascend_kv_proxy_instance_state{state="unreachable"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.role }} at {{ $labels.address }} fails its health check. Restart it, or open its HTTP
            port to every proxy.

      - alert: AscendKVEngineKeepsFailing
        expr: sum by (job, role, address) (rate(ascend_kv_proxy_instance_rests_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.role }} at {{ $labels.address }} keeps failing requests that its peers serve. Read its
            log, and restart it.

  - name: ascend_kv_connector
    rules:
      - alert: AscendKVMisses
        expr: |
          sum by (job, instance) (rate(vllm:ascend_kv_misses_total[5m])) / (
            sum by (job, instance) (rate(vllm:ascend_kv_misses_total[5m]))
            + sum by (job, instance) (rate(vllm:ascend_kv_load_seconds_count{stage="copy"}[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests reach the D at {{ $labels.instance }} without usable KV.
            Find the cause in its log, and run `ascend-kv doctor`.

      - alert: AscendKVLoadsFail
        expr: |
          sum by (job, instance) (rate(vllm:ascend_kv_failures_total[5m])) / (
            sum by (job, instance) (rate(vllm:ascend_kv_failures_total[5m]))
            + sum by (job, instance) (rate(vllm:ascend_kv_load_seconds_count{stage="copy"}[5m]))
          ) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of KV loads fail on the D at {{ $labels.instance }}. Find the error
            in its log, and its remedy in docs/operations.md.

      - alert: AscendKVLeasesExpire
        expr: sum by (job, instance) (rate(vllm:ascend_kv_expired_leases_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Leases keep expiring on the P at {{ $labels.instance }}, and hold its cache until then. Check that
            every D and proxy reaches its `port_range`.
