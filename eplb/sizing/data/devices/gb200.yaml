# A node here is one NVL72 rack, since NVLink joins all of it.
version: 1
family: blackwell
sources:
  - "GB200 NVL72 peaks, memory and links: AIConfigurator 0.12.0, systems/gb200.yaml, which cites NVIDIA's datasheet"
  - "Link latencies are assumed"
tflops_16bit: 2500
tflops_8bit: 5000
tflops_4bit: 10000
memory_gib: 185
memory_gb_per_s: 8000
devices_per_node: 72
devices_per_host: 4
node_gb_per_s: 900
node_latency_us: 1
network_gb_per_s: 100
network_latency_us: 5
