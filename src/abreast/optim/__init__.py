"""The update: guarding and counting `optimizer.step`, sharding it, and clipping before it."""
