# One device is one die. A package has two.
version: 1
family: ascend
sources:
  - "Atlas 800 A3 (752T): Ascend/msmodeling 84fec85, tensor_cast/device.py, which marks its latencies as unconfirmed"
  - "Memory speed: 1.6 TB/s a die, from readers' notes on the CloudMatrix paper. The constants are fitted with it. msmodeling has 1,759 GB/s"
tflops_16bit: 353.9
tflops_8bit: 752
memory_gib: 64
memory_gb_per_s: 1600
devices_per_node: 16
node_gb_per_s: 196
node_latency_us: 0.5
network_gb_per_s: 196
network_latency_us: 5.5
one_fabric: true
max_devices: 768
