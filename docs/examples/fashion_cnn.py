"""A convolutional network on Fashion-MNIST, with PyTorch.

python fashion_cnn.py
pskv-launch -n 2 -s 2 python fashion_cnn.py --on-servers
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import pskv
import pskv.torch


def load(path: Path, limit: int) -> TensorDataset:
    batch = next(pskv.Reader(path).batches(limit))
    images = torch.as_tensor(batch.values).unsqueeze(1) / 255
    return TensorDataset(images, torch.as_tensor(batch.labels).long())


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 5 * 5, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def evaluate(kv: pskv.Store, model: nn.Module, data: TensorDataset) -> float:
    """Each worker takes its share, so every image counts once."""
    sampler = pskv.torch.ShardSampler(data, num_parts=kv.num_workers, part_index=kv.rank)
    correct = 0
    with torch.no_grad():
        for images, labels in DataLoader(data, 500, sampler=sampler):
            correct += (model(images).argmax(1) == labels).sum()
    total_correct, count = pskv.torch.all_sum(kv, correct, len(sampler))
    return total_correct / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit", type=int, default=60000, help="use only this many images")
    parser.add_argument("--on-servers", action="store_true", help="let the servers step")
    arguments = parser.parse_args()
    train = load(arguments.data / "train-images-idx3-ubyte.gz", arguments.limit)
    test = load(arguments.data / "t10k-images-idx3-ubyte.gz", arguments.limit)
    torch.manual_seed(0)
    model = make_model()

    with pskv.create("dist_sync") as kv:
        sampler = pskv.torch.ShardSampler(
            train, num_parts=kv.num_workers, part_index=kv.rank, seed=0
        )
        adamw = torch.optim.AdamW(model.parameters(), lr=2e-3)
        optimizer = pskv.torch.DistributedOptimizer(
            adamw, model, kv, on_servers=arguments.on_servers
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)

        for epoch in range(arguments.epochs):
            sampler.set_epoch(epoch)
            for images, labels in DataLoader(train, 64, sampler=sampler):
                optimizer.zero_grad()
                optimizer.set_weight(len(labels))
                functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            optimizer.join(scheduler)
            scheduler.step()

            accuracy = evaluate(kv, model.eval(), test)
            model.train()
            if kv.rank == 0:
                print(f"epoch {epoch + 1}: test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
