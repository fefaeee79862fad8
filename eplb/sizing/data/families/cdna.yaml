# No kernel times were to be had. These are Hopper's shares of peak times 0.32, which benchmarks/fit_sizing.py fits
# to three runs of vLLM from May 2025, without AMD's AITER kernels. A tuned server is likely to be faster.
matrix: 0.19
memory: 0.28
vector: 0.15
expert_matrix: 0.13
expert_memory: 0.29
attention: 0.14
latent: 0.15
cache: 0.26
# Assumed to be as on Hopper:
product_us: 7.6
expert_us: 52
unpacking: 0.76
attention_us: 16
collective: 0.57
collective_us: 2.3
overlap: 0.76
kernel_us: 2.2
link: 0.8
tile_rows: 64
vendor: amd
