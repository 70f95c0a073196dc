"""An ordinary torchrun script, which knows nothing of cells. Each rank adds its number, from 1, to a sum."""

import sys
import time

import torch
import torch.distributed as dist

steps = int(sys.argv[1])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
for step in range(steps):
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    print(f"step {step}: rank {rank} of {size} has the sum {total.item()}", flush=True)
    time.sleep(1)
dist.destroy_process_group()
