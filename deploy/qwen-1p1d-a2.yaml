# Qwen2.5 7B on two devices of one Atlas A2. Never run on hardware. The address is an example.
version: 1
name: qwen-1p1d
model: /models/Qwen2.5-7B-Instruct
hardware: a2
vllm_ascend: 0.23.0
hosts: [192.0.2.1]
interface: eth0

prefill:
  tp: 1
decode:
  tp: 1

args:
  served-model-name: qwen
  max-model-len: 32768
  gpu-memory-utilization: 0.9
  seed: 1024

connector:
  datadist_mode: auto
