"""One update, from a batch to the optimizer's step. `controller.py` has its owner."""
