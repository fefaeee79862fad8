version: 1
family: hopper
sources:
  - "H100 SXM peaks, memory and NVLink: glennklockwood.com/garden/processors/h100"
  - "Memory is what nvidia-smi shows of the nominal 80 GB"
  - "One 400 Gb/s NIC per GPU: MLPerf Inference v3.1, Dell XE9680"
  - "Link latencies are assumed"
tflops_16bit: 989.4
tflops_8bit: 1979
memory_gib: 79.6
memory_gb_per_s: 3350
devices_per_node: 8
node_gb_per_s: 450
node_latency_us: 1
network_gb_per_s: 50
network_latency_us: 3
