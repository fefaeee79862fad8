version: 1
family: ampere
sources:
  - "A100 SXM 80 GB peaks, memory, NVLink and one 200 Gb/s NIC per GPU: AIConfigurator 0.12.0, systems/a100_sxm.yaml"
  - "Link latencies are assumed"
tflops_16bit: 312
tflops_8bit: 624
memory_gib: 80
memory_gb_per_s: 2039
devices_per_node: 8
node_gb_per_s: 300
node_latency_us: 1
network_gb_per_s: 25
network_latency_us: 3
