"""Generate with a transformers MoE whose experts are spread over the ranks and balanced.

torchrun --standalone --nproc-per-node 2 examples/transformers_model.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from eplb.integrations.transformers import load
from eplb.scheduler import start_scheduler
from eplb.worker import attach

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
# Starts the process group, and reads only this rank's experts. For a model in memory, call parallelize(model).
model = load(sys.argv[1], dtype=torch.float32)
rank = dist.get_rank()

scheduler = start_scheduler() if rank == 0 else None
contact = [scheduler.address, scheduler.auth_key] if scheduler else [None, None]
dist.broadcast_object_list(contact)

prompt = tokenizer(["The capital of France is", "def fibonacci(n):"][rank % 2], return_tensors="pt")
with attach(model, contact[0], auth_key=contact[1], interval=8) as balancer:
    # It steps the balancer after each pass, and a rank that has finished keeps computing for the others.
    tokens = model.generate(**prompt, max_new_tokens=24 + 8 * rank, do_sample=False)
    print(f"rank {rank}: {balancer.status()['steps']} steps, {tokenizer.decode(tokens[0])!r}")

if scheduler:
    scheduler.close()
