"""Saving a run and continuing it, on any number of workers. docs/formats.md gives the format."""
