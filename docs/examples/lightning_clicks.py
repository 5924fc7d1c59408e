"""A click model in Lightning: its tables are on the servers, and its tower is under DDP.

pskv-launch -n 2 python lightning_clicks.py --epochs 3 --folder run

Run it again with more epochs, and it resumes.
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import pskv.torch
from pskv.torch.lightning import Strategy


class Clicks(lightning.LightningModule):
    def __init__(self, kv: pskv.Store) -> None:
        super().__init__()
        modules = {
            name: pskv.torch.Embedding(None, 8, kv, name, std=0.1, optimizer=pskv.Adagrad(lr=0.3))
            for name in ("user", "item")
        }
        self.tables = pskv.torch.EmbeddingCollection(modules, concat=True)
        self.tower = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        scores: Tensor = self.tower(self.tables({"user": users, "item": items}))
        return scores[:, 0]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        users, items, clicks = batch
        return nn.functional.binary_cross_entropy_with_logits(self(users, items), clicks)

    def test_step(self, batch: list[Tensor]) -> None:
        users, items, clicks = batch
        self.log("accuracy", ((self(users, items) > 0) == clicks).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def made_up_clicks(count: int, seed: int) -> TensorDataset:
    users, items = torch.randint(100, (2, count), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(users << 40, items << 40, (users % 5 + items % 3 > 3).float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("run"))
    options = parser.parse_args()

    with pskv.create("dist_sync") as kv:
        on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        trainer = lightning.Trainer(
            strategy=Strategy(kv),
            devices=on_this_host,
            num_nodes=kv.num_workers // on_this_host,
            max_epochs=options.epochs,
            callbacks=[ModelCheckpoint(options.folder, save_last=True)],
            logger=False,
        )
        model, last = Clicks(kv), options.folder / "last.ckpt"
        loader = DataLoader(made_up_clicks(4001, seed=0), 64, shuffle=True)
        trainer.fit(model, loader, ckpt_path=last if last.exists() else None)
        (result,) = trainer.test(model, DataLoader(made_up_clicks(1000, 1), 100), verbose=False)
        trainer.print(f"epoch {trainer.current_epoch}: test accuracy {result['accuracy']:.3f}")


if __name__ == "__main__":
    main()
