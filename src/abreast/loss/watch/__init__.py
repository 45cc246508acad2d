"""Watching a script compute, to know which tensors are rows of a share, sums of those, or mixtures."""
