"""Saving a run and continuing it, on any number of workers. docs/checkpoints.md gives the format."""
