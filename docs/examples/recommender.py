"""A recommender in PyTorch: tables on the servers, and a dense tower on every worker.

python recommender.py
pskv-launch -n 2 -s 2 python recommender.py --checkpoint DIR
pskv-worker checkpoint export DIR recommender.safetensors
"""

import argparse
import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import pskv
import pskv.torch

USERS, ITEMS, TAGS, DIM = 200, 100, 20, 8
TABLES = pskv.torch.Embedding, pskv.torch.EmbeddingBag


def make_clicks(count: int, seed: int) -> TensorDataset:
    """Users, items, the items' tags, and clicks that follow from hidden tastes."""
    world, draws = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    tastes, traits = torch.randn(USERS, 2, generator=world), torch.randn(ITEMS, 2, generator=world)
    appeal = torch.randn(TAGS, generator=world)
    tags_of = torch.randint(TAGS, (ITEMS, 3), generator=world)
    # A user's id is any 64-bit number, such as a hash.
    ids = torch.randint(2**62, (USERS,), generator=world)
    users = torch.randint(USERS, (count,), generator=draws)
    items = torch.randint(ITEMS, (count,), generator=draws)
    liking = (tastes[users] * traits[items]).sum(1) + appeal[tags_of[items]].mean(1)
    return TensorDataset(ids[users], items, tags_of[items], (liking > 0).float())


class Recommender(nn.Module):
    def __init__(self, users: nn.Module, items: nn.Module, tags: nn.Module) -> None:
        super().__init__()
        self.users, self.items, self.tags = users, items, tags
        self.tower = nn.Sequential(nn.Linear(2 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, items: Tensor, tags: Tensor) -> Tensor:
        features = torch.cat([self.users(users) * self.items(items), self.tags(tags)], dim=1)
        logits: Tensor = self.tower(features)
        return logits.squeeze(1)


def make_model(kv: pskv.Store) -> Recommender:
    rule = pskv.Adagrad(lr=0.2)
    return Recommender(
        pskv.torch.Embedding(None, DIM, kv, "users", std=0.1, optimizer=rule),
        pskv.torch.Embedding(ITEMS, DIM, kv, "items", std=0.1, optimizer=rule),
        pskv.torch.EmbeddingBag(TAGS, DIM, kv, "tags", std=0.1, optimizer=rule),
    )


def evaluate(kv: pskv.Store, model: nn.Module, data: TensorDataset) -> tuple[float, float]:
    """The loss and the accuracy."""
    mine = pskv.shard(len(data), num_parts=kv.num_workers, part_index=kv.rank)
    *features, clicks = data[mine]
    with torch.no_grad():
        logits = model(*features)
    loss = functional.binary_cross_entropy_with_logits(logits.double(), clicks, reduction="sum")
    total_loss, correct = pskv.torch.all_sum(kv, loss, ((logits > 0) == clicks).sum())
    return total_loss / len(data), correct / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoint", metavar="DIR", help="save each epoch there, and resume")
    arguments = parser.parse_args()
    train, test = make_clicks(20001, seed=1), make_clicks(2001, seed=2)
    torch.manual_seed(0)

    with pskv.create("dist_sync") as kv:
        model = make_model(kv)
        tables = [each for each in model.children() if isinstance(each, TABLES)]
        adam = torch.optim.Adam(model.parameters(), lr=0.01)
        optimizer = pskv.torch.DistributedOptimizer(adam, model, kv)
        sampler = pskv.torch.ShardSampler(
            train, num_parts=kv.num_workers, part_index=kv.rank, seed=0
        )
        if arguments.checkpoint:
            optimizer.restore(arguments.checkpoint, missing_ok=True)

        for epoch in range(optimizer.epochs, arguments.epochs):
            sampler.set_epoch(epoch)
            batches, ahead = itertools.tee(DataLoader(train, 200, sampler=sampler))
            next(ahead, None)
            for (*features, clicks), following in itertools.zip_longest(batches, ahead):
                optimizer.zero_grad()
                optimizer.set_weight(len(clicks))
                loss = functional.binary_cross_entropy_with_logits(model(*features), clicks)
                # The next batch's rows then follow this step's update at once.
                for table, ids in zip(tables, following or ()):
                    table.prefetch(ids)
                loss.backward()
                optimizer.step()
            optimizer.join()
            if arguments.checkpoint:
                optimizer.save(arguments.checkpoint)

            test_loss, accuracy = evaluate(kv, model, test)
            if kv.rank == 0:
                print(f"epoch {epoch + 1}: test loss {test_loss:.6f}, test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
