# Shares of peak that kernels reach, and their fixed costs.
# Fitted by benchmarks/fit_kernels.py to the times that NVIDIA measured for AIConfigurator 0.12.0 (Apache-2.0):
matrix: 0.73
memory: 0.83
product_us: 6.9
expert_matrix: 0.22
expert_memory: 0.84
expert_us: 69
unpacking: 1
attention: 0.43
latent: 0.32
cache: 0.66
attention_us: 27
collective: 0.52
collective_us: 3.3
# Assumed to be as on Hopper:
vector: 0.47
wide_vector: 0.4
kernel_us: 2.2
overlap: 0.76
link: 0.8
tile_rows: 64
vendor: nvidia
fp8_as: 16bit
