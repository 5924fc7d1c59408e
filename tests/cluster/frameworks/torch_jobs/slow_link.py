"""Trains on Fashion-MNIST at every step and by LocalSGD, and prints accuracy and bytes sent."""

import functools
import json
import sys

import torch
from torch import nn
from torch.nn import functional

import pskv
import pskv.torch
from traffic import sent_and_received

EPOCHS, BATCH_SIZE = 5, 64


def load(name):
    batch = next(pskv.Reader(f"{sys.argv[1]}/{name}-images-idx3-ubyte.gz").batches(60000))
    return torch.as_tensor(batch.values).flatten(1).div_(255), torch.as_tensor(batch.labels).long()


def train(kv, wrap, images, labels):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = wrap(torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), model, kv)
    part = {"num_parts": kv.num_workers, "part_index": kv.rank}
    steps = EPOCHS * -(-len(labels) // (kv.num_workers * BATCH_SIZE))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for epoch in range(EPOCHS):
        order = torch.tensor(pskv.shard(len(labels), **part, seed=0, epoch=epoch))
        for batch in order.split(BATCH_SIZE):
            optimizer.zero_grad()
            optimizer.set_weight(len(batch))
            functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            scheduler.step()
        optimizer.join(scheduler)
    return model


with pskv.create(settings={"PSKV_TRANSPORT": "tcp"}) as kv:
    data, (test_images, test_labels) = load("train"), load("t10k")
    results = {}
    for name, wrap in [
        ("sync", pskv.torch.DistributedOptimizer),
        ("local", functools.partial(pskv.torch.LocalSGD, local_steps=50)),
    ]:
        before, _ = sent_and_received()
        model = train(kv, wrap, *data)
        accuracy = (model(test_images).argmax(1) == test_labels).double().mean().item()
        results[name] = {"accuracy": accuracy, "bytes_sent": sent_and_received()[0] - before}
    print(json.dumps(results))
