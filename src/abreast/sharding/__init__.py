"""Sharded parameters and tensor parallelism, on torch's `fully_shard` and `parallelize_module`."""
