"""Abreast for Lightning's Trainer: `Trainer(strategy=AbreastStrategy())`."""

from abreast.lightning.strategy import AbreastStrategy

__all__ = ["AbreastStrategy"]
