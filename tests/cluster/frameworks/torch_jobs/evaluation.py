"""Prints a fixed model's count and metrics on a CSV file, by sampler and by dataset."""

import json
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

import pskv
from pskv.torch import ShardDataset, ShardSampler, all_sum


def evaluate(kv, batches):
    count = correct = error = 0
    for values, labels in batches:
        scores = values.double().sum(1)
        count += len(labels)
        correct += ((scores > 0) == labels).sum()
        error += (scores - labels).square().sum()
    count, correct, error = all_sum(kv, count, correct, error)
    return count, correct / count, error / count


with pskv.create() as kv:
    part = {"num_parts": kv.num_workers, "part_index": kv.rank}
    whole = next(pskv.Reader(sys.argv[1]).batches(10**6))
    data = TensorDataset(torch.as_tensor(whole.values), torch.as_tensor(whole.labels))
    by_sampler = DataLoader(data, 64, sampler=ShardSampler(data, **part, seed=3))
    by_dataset = DataLoader(ShardDataset(sys.argv[1], **part, batch_size=64), None, num_workers=1)
    parsed = ((batch["values"], batch["labels"]) for batch in by_dataset)
    print(json.dumps([evaluate(kv, by_sampler), evaluate(kv, parsed)]))
