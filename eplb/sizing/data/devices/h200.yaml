version: 1
base: h100
sources:
  - "H200 SXM memory: datacrunch.io/blog/deepseek-v3-llm-nvidia-h200-gpu-inference-benchmarking"
  - "Memory is what nvidia-smi shows of the nominal 141 GB"
memory_gib: 140.4
memory_gb_per_s: 4800
