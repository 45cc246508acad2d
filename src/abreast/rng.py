"""The process's global random generators (Python, NumPy, torch, the device), handled as one."""

import hashlib
import random
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
State = dict[str, Any]
_numpy: Any = np.random


def derive(*parts: object) -> int:
    """A 63-bit seed. Hashing keeps (seed 0, epoch 1) apart from (seed 1, epoch 0)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_all(seed: int, device: torch.device = CPU) -> None:
    # Python and NumPy would give one and the same numbers from this seed, so each gets its own bits.
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_state(device: torch.device = CPU) -> State:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: State, device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


class Generators:
    """A state of their own, which stands in for the CPU's global generators inside each `with` block."""

    def __init__(self, seed: int = 0, state: State | None = None) -> None:
        self._seed: int | None = seed if state is None else None
        self._numpy = np.random.MT19937(0)  # swapped in whole, since copying its state is slow
        if state is not None:
            self._python, self._torch, self._numpy.state = state["python"], state["torch"], state["numpy"]

    @property
    def state(self) -> State | None:
        """Between blocks; None before the first."""
        if self._seed is not None:
            return None
        return {"python": self._python, "torch": self._torch, "numpy": self._numpy.state}

    def reseeded(self, seed: int) -> "Generators":
        self._seed = seed
        return self

    def __enter__(self) -> None:
        self._outer = (random.getstate(), torch.get_rng_state(), _numpy.get_bit_generator())
        _numpy.set_bit_generator(self._numpy)
        if self._seed is None:
            random.setstate(self._python)
            torch.set_rng_state(self._torch)
        else:
            seed_all(self._seed)
            self._seed = None

    def __exit__(self, *_: object) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        random.setstate(self._outer[0])
        torch.set_rng_state(self._outer[1])
        _numpy.set_bit_generator(self._outer[2])
