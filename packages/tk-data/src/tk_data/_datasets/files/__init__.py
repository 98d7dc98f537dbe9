"""`Files`: a dataset over tar, Parquet and JSON Lines shards."""
