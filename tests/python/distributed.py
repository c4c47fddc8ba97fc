"""One of two ranks under DistributedDataParallel. Its arguments are that rank and a shared file."""

import copy
import os
import sys

import torch
from models import error_of, make_inputs, make_transformer
from torch.nn.parallel import DistributedDataParallel

rank = int(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", world_size=2, rank=rank)
torch.manual_seed(0)
model = make_transformer("gpt2", "sdpa")
model.resize_token_embeddings(5000, mean_resizing=False)
model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
ids = make_inputs("gpt2", 4, 12)["input_ids"]
whole = copy.deepcopy(model)
whole(ids, labels=ids).loss.backward()
# With small buckets, PyTorch cuts the graph in several, to overlap them with the exchange.
shared = DistributedDataParallel(model, bucket_cap_mb=1)
fast = torch.compile(shared, backend="tinyfuse", options={"strict": True})
fast(ids[rank::2], labels=ids[rank::2], use_cache=False).loss.backward()
for (name, found), wanted in zip(model.named_parameters(), whole.parameters(), strict=True):
    assert error_of(found.grad, wanted.grad) < 2e-5, name
torch.distributed.destroy_process_group()
