version: 1
base: gb200
sources:
  - "GB300 NVL72 peaks and memory: AIConfigurator 0.12.0, systems/gb300.yaml, which cites NVIDIA's datasheet"
tflops_4bit: 15000
tops_int8: 165
memory_gib: 277.5
