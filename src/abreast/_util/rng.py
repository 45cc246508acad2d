"""The process's global random generators (Python, NumPy, torch, the device), handled as one.

Note [RNN dropout]: cuDNN's RNNs keep a dropout state of their own, which no checkpoint can hold. Any
`manual_seed`, `set_state` or `set_offset` of the device's generator has the next forward rebuild it, and wait
for the device. So a step seeds *quietly*, and that state is rebuilt only where the draws must not depend on
the past: in a new pass, after a save or a load, and for a chunk.
"""

import hashlib
import random
from typing import Any, TypeGuard

import numpy as np
import torch

CPU = torch.device("cpu")
State = dict[str, Any]
AnyGenerator = torch.Generator | random.Random | np.random.RandomState | np.random.Generator
_numpy: Any = np.random
# A generator that nobody has seeded has 64 random bits, others in each process. A script that seeds before
# it imports us all but always uses a small number.
_arbitrary_seeds = {torch.initial_seed()} if torch.initial_seed() >= 1 << 32 else set()
_SEARCHED = 1 << 22
_ODD = 0x9E3779B97F4A7C15  # multiplying by it spreads a small number over all bits


def derive(*parts: object) -> int:
    """Hash these parts into a 63-bit seed, which keeps (seed 0, epoch 1) apart from (seed 1, epoch 0)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def mix(seed: int, *counts: int) -> int:
    """Make a seed from another and some counters. It is for every step, where `derive` is too slow."""
    for count in counts:
        seed = seed * _ODD + count
    return seed * _ODD % 2**63


def seed_all(seed: int, device: torch.device = CPU) -> None:
    # Python and NumPy would give one and the same numbers from this seed, so each gets its own bits.
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_quietly(seed: int, device: torch.device) -> None:
    """Do as `seed_all` does, but let RNNs go on with their dropout state. See Note [RNN dropout]."""
    twin = _twin_generator(device)
    seed_all(seed, device if twin is None else CPU)
    if twin is not None:
        twin.manual_seed(seed)


def restart_rnn_dropout(device: torch.device) -> None:
    """Have RNNs draw a new dropout state from the device's generator, as they do after a load."""
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(_torch_state(device), device)


def _twin_generator(device: torch.device) -> torch.Generator | None:
    """Return a generator that shares the state of the device's, and that RNNs do not watch."""
    if device.type == "cpu" or device.index is None:
        return None
    try:
        return torch.get_device_module(device).default_generators[device.index].graphsafe_get_state()  # type: ignore[no-any-return]
    except (AttributeError, IndexError, RuntimeError):  # this backend has none, or has not started yet
        return None


def get_state(device: torch.device = CPU) -> State:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = _torch_state(device)
    return state


def set_state(state: State, device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def is_own_generator(value: object) -> TypeGuard[AnyGenerator]:
    """Say whether a value is a generator other than the global ones, with a state that can be saved."""
    if value is torch.default_generator or isinstance(value, random.SystemRandom):
        return False
    return isinstance(value, AnyGenerator)


def state_of(generator: AnyGenerator) -> object:
    """Return the state of one of the user's own generators."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state_of(generator: AnyGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_state(value: object, device: torch.device) -> bool:
    """Say whether a value has the form of a state of Python's, NumPy's or torch's generators."""
    match value:
        case (int(), tuple(words), None | float()):
            return len(words) == len(random.getstate()[1])
        case ("MT19937", _, _, _, _):
            return True
        case {"bit_generator": str(name), "state": _}:
            return hasattr(np.random, name)
    if getattr(value, "dtype", None) is not torch.uint8:
        return False
    return any(getattr(value, "shape", None) == _torch_state(own).shape for own in (CPU, device))


def state_like(state: Any, seed: int, device: torch.device) -> object:
    """Return the state that `seed` gives to the kind of generator that `state` is of."""
    if isinstance(state, torch.Tensor):
        outer, owner = get_state(device), CPU if state.shape == _torch_state(CPU).shape else device
        seed_all(seed, device)
        fresh = _torch_state(owner)
        set_state(outer, device)
        return fresh
    if isinstance(state, dict):
        bits = getattr(np.random, state["bit_generator"])(seed)
        return np.random.RandomState(bits).get_state(legacy=False) if "gauss" in state else bits.state
    return state_from(seed)["numpy" if state[0] == "MT19937" else "python"]


def _torch_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def seed_of(torch_state: torch.Tensor) -> int | None:
    """Return the seed behind a state of torch's CPU generator, or None if the script has never set one."""
    seed = torch.Generator().set_state(torch_state).initial_seed()
    return None if seed in _arbitrary_seeds else seed


def mark_unseeded() -> None:
    """Record that torch's generator now has the state of a process in which nobody had seeded it."""
    _arbitrary_seeds.add(torch.initial_seed())


def seeded_with(seed: int, state: State) -> list[str]:
    """List those of Python's and NumPy's generators that were given this seed, as `set_seed` helpers do.

    Neither remembers its seed, so their next numbers are looked for among the first that the seed gives.
    """
    seeded = {
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed % 2**32).get_state(),
    }
    found = []
    for name, fresh in seeded.items():
        early, coming = _twister(name, fresh).random_raw(_SEARCHED), _twister(name, state[name]).random_raw(2)
        if ((early[:-1] == coming[0]) & (early[1:] == coming[1])).any():
            found.append(name)
    return found


def _twister(name: str, state: Any) -> np.random.MT19937:
    """Turn a state of Python's or NumPy's generator into the Mersenne twister that both are."""
    key, position = (state[1][:-1], state[1][-1]) if name == "python" else _numpy_place(state)
    twister: Any = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}
    return twister


def has_drawn_more_than(words: int, name: str, before: State, after: State) -> bool:
    """Say whether Python's or NumPy's generator has given more than so many words between two states."""
    if same_state(name, before, after):
        return False
    return _twister(name, after[name]).random_raw() not in _twister(name, before[name]).random_raw(words + 1)


def state_from(seed: int) -> State:
    """Return the states that `seed_all` would leave in Python's and NumPy's generators."""
    return {"python": random.Random(seed).getstate(), "numpy": np.random.RandomState(seed >> 31).get_state()}


def same_state(name: str, first: State, second: State) -> bool:
    """Say whether one of the CPU's generators stands at the same place in two states."""
    if name == "torch":
        return torch.equal(first[name], second[name])
    if name == "numpy":
        (key, position), (other_key, other_position) = _numpy_place(first[name]), _numpy_place(second[name])
        return position == other_position and np.array_equal(key, other_key)
    return bool(first[name] == second[name])


def _numpy_place(state: Any) -> tuple[np.ndarray, int]:
    """Return the key and the position from either of NumPy's two forms of state."""
    key, position = (state["state"]["key"], state["state"]["pos"]) if isinstance(state, dict) else state[1:3]
    return key, position


class Generators:
    """A private state of the CPU's generators, which replaces the global one inside each `with` block."""

    def __init__(self, seed: int = 0, state: State | None = None) -> None:
        self._seed: int | None = seed if state is None else None
        self._numpy = np.random.MT19937(0)  # swapped in whole, since copying its state is slow
        if state is not None:
            self._python, self._torch, self._numpy.state = state["python"], state["torch"], state["numpy"]

    @property
    def state(self) -> State | None:
        """The state between two blocks, or None before the first."""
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

    def __exit__(self, *_: object) -> None:
        self._python, self._torch, self._seed = random.getstate(), torch.get_rng_state(), None
        random.setstate(self._outer[0])
        torch.set_rng_state(self._outer[1])
        _numpy.set_bit_generator(self._outer[2])


class Interlude:
    """Seeds the global generators for a moment, and then lets them go on from where they were.

    Copying the state of Python's generator would cost the most, so that one goes on from a seed that it has
    drawn itself.
    """

    def __init__(self, device: torch.device, quiet: bool = False) -> None:
        self._device = device
        self._is_quiet = quiet  # see Note [RNN dropout]
        self._numpy = np.random.MT19937(0)

    def begin(self, seed: int) -> None:
        self._outer = (
            random.getrandbits(64),
            torch.default_generator.get_state(),
            _numpy.get_bit_generator(),
        )
        if self._device.type != "cpu":
            self._outer_device = torch.get_device_module(self._device).get_rng_state(self._device)
        _numpy.set_bit_generator(self._numpy)
        (seed_quietly if self._is_quiet else seed_all)(seed, self._device)

    def end(self) -> None:
        python_seed, torch_state, numpy_generator = self._outer
        random.seed(python_seed)
        torch.default_generator.set_state(torch_state)
        _numpy.set_bit_generator(numpy_generator)
        if self._is_quiet and (twin := _twin_generator(self._device)) is not None:
            twin.set_state(self._outer_device)
        elif self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._outer_device, self._device)
