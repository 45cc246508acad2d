"""Training loops as people write them. Each runs as plain PyTorch and on Abreast; see test_loops.py."""
