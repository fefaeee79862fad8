version: 1
family: ascend
sources:
  - "Atlas 800 A2 (376T): Ascend/msmodeling 84fec85, tensor_cast/device.py, which marks its latencies as unconfirmed"
  - "Memory speed: 1.6 TB/s a die, from readers' notes on the CloudMatrix paper. The constants are fitted with it. msmodeling has 1,759 GB/s"
tflops_16bit: 353.9
tflops_8bit: 752
memory_gib: 64
memory_gb_per_s: 1600
devices_per_node: 8
node_gb_per_s: 196
node_latency_us: 0.5
full_mesh: true
gathers_tokens: true
network_gb_per_s: 25
network_latency_us: 1.5
