"""Parquet for pskv.torch.ShardDataset, through pyarrow. See docs/parquet.md.

Only `listing` and `rows` can be imported without pyarrow.
"""
