version: 1
family: blackwell
sources:
  - "B200 SXM peaks, memory and links: AIConfigurator 0.12.0, systems/b200_sxm.yaml, which cites NVIDIA's datasheet"
  - "One 400 Gb/s NIC per GPU, and the link latencies, are assumed"
tflops_16bit: 2250
tflops_8bit: 4500
tflops_4bit: 9000
memory_gib: 180
memory_gb_per_s: 7700
devices_per_node: 8
node_gb_per_s: 900
node_latency_us: 1
network_gb_per_s: 50
network_latency_us: 3
