"""Giving each worker its share of every batch, and putting results back together."""
