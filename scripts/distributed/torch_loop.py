"""A PyTorch loop with a process for each device, and no Keras. It also runs as one plain process.

torchrun --nproc-per-node 2 torch_loop.py index.pkl
"""

import argparse
import os

import numpy as np
import torch
from torch import nn

import keras_buckets as kb

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("index", help="an index with a column `label`")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=8, help="for each process")
parser.add_argument("--out", default="weights.npz", help="where the first process saves the weights")
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
distributed = "RANK" in os.environ
if distributed:
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

# Every process gives the same arguments. The loader finds its rank from torch.distributed.
loader = kb.BucketLoader(
    options.index, framework="torch", batch_size=options.batch_size, rescale=1 / 255, max_shapes=4, remainder="fill"
)
torch.manual_seed(0)
classes = len(loader.class_names)
model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes))
trained = nn.parallel.DistributedDataParallel(model.to(device)) if distributed else model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(options.epochs):
    for batch in loader:
        images, labels, weights = (tensor.to(device, non_blocking=True) for tensor in batch)
        # The weights are zero on the repeats that keep the ranks in step.
        loss = (nn.functional.cross_entropy(trained(images), labels, reduction="none") * weights).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss of the last step {loss.item():.4f}")

if not distributed or torch.distributed.get_rank() == 0:
    np.savez(options.out, **{name: value.cpu().numpy() for name, value in model.state_dict().items()})
if distributed:
    torch.distributed.destroy_process_group()
