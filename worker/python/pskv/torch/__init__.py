"""PyTorch on pskv. See docs/pytorch.md.

kv = pskv.create("dist_sync")
sampler = pskv.torch.ShardSampler(data, num_parts=kv.num_workers, part_index=kv.rank)
optimizer = pskv.torch.DistributedOptimizer(optimizer, model, kv)
"""

from . import _process_group  # noqa: F401 (it registers the back end)
from ._collection import EmbeddingCollection
from ._data import ShardDataset, ShardSampler
from ._embedding import Embedding, EmbeddingBag
from ._join import all_sum
from ._local_sgd import LocalSGD
from ._optimizer import DistributedOptimizer
from ._predictor import Predictor

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "LocalSGD",
    "Predictor",
    "ShardDataset",
    "ShardSampler",
    "all_sum",
]
