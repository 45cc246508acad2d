"""Summing gradients over workers, and what has to happen around that."""
