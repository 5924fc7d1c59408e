"""The recommender example's export, in plain PyTorch: exported.py EXAMPLES CHECKPOINT EXPORT."""

import sys

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import pskv

sys.path.insert(0, sys.argv[1])
import recommender

tensors = load_file(sys.argv[3])
*features, clicks = recommender.make_clicks(2001, seed=2).tensors
ids = [tensors.pop(f"{table}.ids").long() for table in ("users", "items", "tags")]
model = recommender.Recommender(
    nn.Embedding.from_pretrained(tensors.pop("users.rows")),
    nn.Embedding.from_pretrained(tensors.pop("items.rows")),
    nn.EmbeddingBag.from_pretrained(tensors.pop("tags.rows")),
)
# Being strict, this also shows that the export has nothing else, such as a gradient.
model.tower.load_state_dict({k.removeprefix("model/tower."): v for k, v in tensors.items()})
logits = model(*map(torch.searchsorted, ids, features))

with pskv.create("local") as kv:
    original = recommender.make_model(kv)
    adam = torch.optim.Adam(original.parameters())
    pskv.torch.DistributedOptimizer(adam, original, kv).restore(sys.argv[2])
    assert torch.equal(logits, original(*features))
print(f"test loss {functional.binary_cross_entropy_with_logits(logits.double(), clicks):.6f}")
