# Scrapes one fleet. Put in your own addresses. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Each proxy by its own address, never through a load balancer. The alerts take one job for one fleet.
  - job_name: proxy
    static_configs:
      - targets: ["127.0.0.1:8000"]
  # Each engine's HTTP port. vLLM's metrics name no role, so the job tells P from D.
  - job_name: prefill
    static_configs:
      - targets: ["127.0.0.1:8100"]
  - job_name: decode
    static_configs:
      - targets: ["127.0.0.1:8200"]
