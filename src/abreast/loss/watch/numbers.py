"""Telling the Python numbers that count a share's items from constants.

Note [Counts]: a number that differs among workers is a count, and `loss/counts.py` finds its total. On equal
shares, though, 4 samples look like the constant 4. So sizes are handed to the script as `Length`s, which it
can pass on and multiply. `len`, `int` and `float` can only return plain numbers, so what they have returned
is remembered until the next batch, and a formula's numbers are compared with that.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abreast.loss.batches import Origin
from abreast.loss.watch.sites import NOWHERE, Site, calling_site
from abreast.loss.watch.terms import Evidence, Number

ROWS = "the rows"  # begins the name of each count of samples
_MAX_AXES = 16


def _arithmetic(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Length | ScaledLength", other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        sides = (other, self) if is_reflected else (self, other)
        result = function(*map(plain, sides))
        first, second = (getattr(side, "power", 0) for side in sides)
        if function is operator.mul:
            power = first + second
        elif function in (operator.add, operator.sub):
            power = first if first == second else 0
        else:
            power = first - second
        if abs(power) == 1:
            return tracked(result, power, self.counts)
        self.counts.note_escape(self)
        return result

    return method


class _Tracked:
    """A number that is known to be in proportion to a count of the share's items, or to its inverse."""

    power: int
    counts: "Counts"

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        self.counts.note_escape(self)
        return pow(plain(self), exponent, modulus)

    def __int__(self) -> int:
        self.counts.note_escape(self)
        return int(plain(self))

    def __float__(self) -> float:
        self.counts.note_escape(self)
        return float(plain(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)


class Length(_Tracked, int):  # type: ignore[misc]
    pass


class ScaledLength(_Tracked, float):  # type: ignore[misc]
    pass


TRACKED = (Length, ScaledLength)


def tracked(value: float, power: int, counts: "Counts") -> Any:
    number = Length(value) if isinstance(value, int) else ScaledLength(value)
    number.power, number.counts = power, counts
    return number


def plain(number: Any) -> Any:
    if isinstance(number, np.generic):
        return number.item()
    return number.real if isinstance(number, TRACKED) else number


class Read:
    """A count that has reached the script as a Python number."""

    __slots__ = ("elements", "is_length", "is_of_sample", "is_rows", "is_tracked", "is_used", "site", "value")

    def __init__(self, site: Site, value: float, is_length: bool, is_tracked: bool) -> None:
        self.site = site
        self.value = value
        self.is_length = is_length  # and not the value of a sum
        self.is_tracked = is_tracked  # then only arithmetic with a float can have made it plain
        self.elements = 0  # of the tensor, if its whole shape was read, whose product cannot be followed
        self.is_of_sample = False  # whether it is one sample's own length
        self.is_rows = False  # whether it is the number of samples
        self.is_used = False  # whether a call of torch has had it already, which explains why it was read

    @property
    def name(self) -> str:
        return f"{ROWS} at {self.site.name}" if self.is_rows else self.site.name


class Counts:
    """The counts that the script has read since its latest batch."""

    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.has_lists = False  # whether the batch has lists, or was taken apart; their `len` cannot be seen
        self.choices: dict[str, int] = {}  # how often an `if` may have gone by the share, in each function
        self.has_read_a_result = False  # whether something that parameters went into has been read
        self._latest: Read | None = None  # until a formula has used it

    def reset(self) -> None:
        self.reads, self.has_lists, self.choices, self._latest = [], False, {}, None
        self.has_read_a_result = False

    def note(
        self,
        site: Site,
        value: float,
        is_length: bool = True,
        is_tracked: bool = False,
        is_rows: bool = False,
        elements: int = 0,
    ) -> None:
        self._latest = Read(site, value, is_length, is_tracked)
        self._latest.is_rows, self._latest.elements = is_rows, elements
        self.reads.append(self._latest)

    def note_sample(self, site: Site, value: float) -> None:
        """Take note of one sample's own length, which matters only as a part of a total."""
        self.reads.append(Read(site, value, is_length=True, is_tracked=False))
        self.reads[-1].is_used = self.reads[-1].is_of_sample = True

    def note_choice(self, site: Site) -> None:
        self.choices[site.function] = self.choices.get(site.function, 0) + 1

    def note_escape(self, number: Any) -> None:
        if number.power == 1:
            self.note(calling_site() or NOWHERE, plain(number))

    def note_arguments(self, args: Sequence[Any]) -> None:
        """Take note of a call that is no arithmetic, such as `view`, which may be what a length was for."""
        latest = self._latest
        if latest is not None and latest.is_length and any(_is_made_from(arg, latest.value) for arg in args):
            latest.is_used, self._latest = True, None

    def may_be_count(self, site: Site, value: object) -> bool:
        """Say whether a number is a length, or stands on a line whose length has had no use yet."""
        is_beside = self._plain_read_at(site) is not None
        return isinstance(value, TRACKED) or (is_beside and isinstance(value, (int, float)))

    def was_just_read(self, site: Site, value: float) -> bool:
        read = self._plain_read_at(site)
        if read is None or (read.is_length and isinstance(value, float) and value == 1):
            return False
        return read.value == value

    def judge(self, value: Any, site: Site, origin: Origin, divides: bool, is_torchs: bool) -> Number:
        """Describe a number by which something is multiplied or divided.

        With `is_torchs`, one of torch's own functions has worked the number out.
        """
        evidence, power = Evidence.NONE, 0
        if isinstance(value, TRACKED):
            evidence, power, self._latest = Evidence.CERTAIN, value.power, None
        elif is_torchs:
            if divides and _is_multiple(value, origin.size):
                evidence, power = Evidence.CERTAIN, 1
        elif not value and self.was_just_read(site, 0):
            evidence, power = Evidence.CERTAIN, 1
        elif value and math.isfinite(value):
            evidence, power = self._compare(value, site, origin.size, divides)
        return Number(plain(value), site, origin, evidence, power)

    def source_of(self, site: Site, value: float) -> Read | None:
        """Return the count that has just been read on this line, if the number is that, or 1 for 0."""
        read = self._plain_read_at(site)
        return read if read is not None and value == max(read.value, 1) else None

    def _plain_read_at(self, site: Site) -> Read | None:
        """Return the latest count, if this line has read it as a plain number and nothing has used it."""
        latest = self._latest
        return latest if latest is not None and latest.site == site and not latest.is_tracked else None

    def totals(self, origin: Origin, source: Read | None = None) -> dict[str, float]:
        """Name the counts that a number could be made from, alike on all workers. The latest comes last."""
        totals: dict[str, float] = {ROWS: origin.size}
        if source is not None:
            return totals | {source.name: source.value}
        for read in self.reads:
            totals.pop(name := read.name, None)
            both = [(f"{name}, in all", totals.pop(f"{name}, in all", 0) + read.value), (name, read.value)]
            totals.update(reversed(both) if read.is_of_sample else both)
        return totals

    def _compare(self, value: float, site: Site, size: int, divides: bool) -> tuple[Evidence, int]:
        """Find the evidence that a plain number is a count, and the power that it would have.

        It is made from the count that its own line has just read, if there is one. Otherwise it is compared
        with all that the turn has read. Only a float can come from a `Length`, since an int stays one.
        """
        reads = [read for read in self.reads if isinstance(value, float) or not read.is_tracked]
        latest = self._latest
        if latest is not None and latest in reads and latest.site == site and latest.value:
            self._latest, latest.is_used = None, True
            return _made_from(value, latest.value, divides)
        unused = [read.value for read in reads if not (read.is_used or read.is_tracked)]
        unused += [size] * self.has_lists
        return self._as_divisor(value, unused) if divides else _as_factor(value, reads, unused)

    def _as_divisor(self, value: float, unused: list[float]) -> tuple[Evidence, int]:
        """Judge a divisor, which may be a count, a line's total of counts, or a shape's product."""
        plain_reads = [read for read in self.reads if not read.is_tracked]
        totals: dict[Site, float] = defaultdict(float)
        for read in plain_reads:
            totals[read.site] += read.value
        products = [read.elements for read in self.reads if read.elements > read.value]
        counts = (*(read.value for read in plain_reads), *totals.values(), *unused, *products)
        if any(_is_close(value, count) for count in counts):
            return Evidence.LIKELY, 1
        is_multiple = any(_is_multiple(value, count) for count in unused)
        return (Evidence.DOUBTFUL, 1) if is_multiple else (Evidence.NONE, 0)


def _made_from(value: float, count: float, divides: bool) -> tuple[Evidence, int]:
    """Judge a number on the line that has read this count."""
    if not divides and isinstance(value, float) and _is_multiple(1 / value, count):
        return Evidence.CERTAIN, -1
    if _is_multiple(value, count) or (divides and abs(value - count) < 0.01):
        return Evidence.CERTAIN, 1
    return Evidence.DOUBTFUL, 1 if divides else -1


def _as_factor(value: float, reads: list[Read], unused: list[float]) -> tuple[Evidence, int]:
    """Judge a factor, which may be a count, one over a count, or half of that, as in a squared error."""
    if isinstance(value, int) and any(value == read.value for read in reads if not read.is_used):
        return Evidence.DOUBTFUL, 1
    is_inverse = any(_is_close(1 / value, read.value) for read in reads)
    is_inverse |= any(_is_close(1 / value, count * times) for count in unused for times in (1, 2))
    return (Evidence.DOUBTFUL, -1) if is_inverse else (Evidence.NONE, 0)


def _is_made_from(arg: object, length: float) -> bool:
    """Say whether a call's argument is a length, holds it, or has it as its own."""
    if isinstance(arg, slice):
        arg = (arg.start, arg.stop)
    if isinstance(arg, (list, range)) and len(arg) == length:
        return True
    if isinstance(arg, (tuple, list)):
        return len(arg) <= _MAX_AXES and any(_is_made_from(item, length) for item in arg)
    return isinstance(arg, int) and arg == length


def _is_close(value: float, count: float) -> bool:
    """Say whether a number is a count, but for something small that keeps it from being 0."""
    return count > 0 and abs(value - count) < 2e-3


def _is_multiple(value: float, count: float) -> bool:
    return count > 0 and round(value / count) > 0 and _is_close(value, count * round(value / count))
