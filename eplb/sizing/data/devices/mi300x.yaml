version: 1
family: cdna
sources:
  - "MI300X peaks and memory: github.com/alpharomercoma/MI300X-vs-H200 (6077fdc), METHODOLOGY.md"
  - "Seven links of 128 GB/s two-way, in a mesh: wheelersnetwork.com, January 2024"
  - "One 400 Gb/s NIC per GPU, and the link latencies, are assumed"
tflops_16bit: 1307.4
tflops_8bit: 2614.9
memory_gib: 192
memory_gb_per_s: 5300
devices_per_node: 8
node_gb_per_s: 448
node_latency_us: 1
full_mesh: true
network_gb_per_s: 50
network_latency_us: 3
