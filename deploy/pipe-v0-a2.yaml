# The V0 engine of vllm-ascend 0.9.1 with AscendPipeConnector, on two devices of each of two Atlas A2.
# Never run on hardware. The addresses are examples; `hccn_tool -i N -ip -g` prints a device's.
version: 1
name: pipe-v0
model: /models/DeepSeek-R1-Distill-Qwen-1.5B
hardware: a2
vllm_ascend: 0.9.1
interface: eth0
hosts:
  - address: 192.0.2.1
    devices: 0-1
    device_ips: [198.51.100.10, 198.51.100.11]
  - address: 192.0.2.2
    devices: 0-1
    device_ips: [198.51.100.20, 198.51.100.21]

prefill:
  tp: 2
decode:
  tp: 2

args:
  served-model-name: deepseek
  max-model-len: 2000
  max-num-batched-tokens: 2000
  gpu-memory-utilization: 0.8  # the pool comes on top of this
  seed: 1024
connector:
  kv_buffer_size: 4e9
