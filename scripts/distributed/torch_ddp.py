"""`fit` on the PyTorch backend, with a process for each device. Keras wraps the model in DDP itself.

KERAS_BACKEND=torch torchrun --nproc-per-node 2 torch_ddp.py index.pkl
"""

import os

import torch
import torch.distributed

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

import job  # noqa: E402  (it imports Keras, which must find the device already chosen)

options = job.arguments(__doc__).parse_args()
seq = job.make_sequence(options)
model = job.make_model(len(seq.class_names))
model.fit(seq, epochs=options.epochs, shuffle=False, verbose=2)
if torch.distributed.get_rank() == 0:
    model.save_weights(options.out)
