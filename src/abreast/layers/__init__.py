"""What a run changes in how a model's layers compute: autocast, BatchNorm, and buffers."""
