"""Finding what a formula's Python numbers would be on the global batch. See Note [Counts]."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from abreast.errors import AbreastError
from abreast.loss.watch.numbers import ROWS
from abreast.loss.watch.program import Key


class Entry(NamedTuple):
    """One worker's, or one micro-batch's, number at some place in a formula."""

    value: float
    power: int | None  # with which it is a count, by what this worker has seen; None if that is in doubt
    counts: Mapping[str, float]  # those that the script had read, by where
    rows: float


class GlobalNumbers:
    """Pools numbers, and remembers which of them have proved to be counts."""

    def __init__(self) -> None:
        self._proved: dict[Key, int] = {}  # a power, once the shares have differed
        self._assumed: dict[Key, int] = {}  # a power, while they have not
        self._unlike_rows: set[Key] = set()  # the numbers that have been other than the count of samples

    def pool(self, key: Key, entries: Sequence[Entry], rows: float) -> float:
        """Return the global batch's number. That has so many `rows`, also on workers that lack the number."""
        total, present = self._pool(key, entries), sum(entry.rows for entry in entries)
        powers = [power for power in (1, -1) if all(_is_of_rows(entry, power) for entry in entries)]
        is_count = total != entries[0].value or entries[0].power
        return (
            total * math.pow(rows / present, powers[0]) if present < rows and powers and is_count else total
        )

    def _pool(self, key: Key, entries: Sequence[Entry]) -> float:
        """Pool a number by the counts that all its workers have read, of which the rows come first."""
        values = [entry.value for entry in entries]
        if len(values) == 1:
            return values[0]
        names = [name for name in entries[0].counts if all(name in entry.counts for entry in entries)]
        columns = {name: [entry.counts[name] for entry in entries] for name in names}
        if len(set(values)) > 1:
            return self._of_differing(key, entries, list(columns.values()))
        small = [own for name, own in columns.items() if max(own) <= 1 and not name.startswith(ROWS)]
        if small and values[0] == 1 and key[0].startswith("the divisor"):
            return max(sum(small[-1]), 1)  # it is max(count, 1), of counts that are 0 or 1
        if all(len(set(own)) > 1 for own in columns.values()) and not all(entry.power for entry in entries):
            self._prove(key, 0)  # all that it could be made from has differed
            return values[0]
        return self._of_equal(key, entries, list(columns.values()))

    def _of_differing(self, key: Key, entries: Sequence[Entry], columns: list[list[float]]) -> float:
        """Pool a number that differs, and so is a count, perhaps with a floor as in `max(count, 1)`."""
        values, rows = [entry.value for entry in entries], columns[0]
        if values != rows:
            self._unlike_rows.add(key)
        is_count = all(entry.power == 1 for entry in entries)
        has_source = len(columns) == 2  # the rows, and the one count that it is known to be made from
        is_floor_likely = min(values) <= 1 and (not is_count or has_source or key in self._unlike_rows)
        may_be_floored = is_floor_likely or not (is_count or values in columns)
        total, power = _total_of(key, values, columns[::-1], may_be_floored)
        if power and _is_in_proportion(values, rows, power):
            self._prove(key, power)
        return total

    def _of_equal(self, key: Key, entries: Sequence[Entry], columns: list[list[float]]) -> float:
        """Pool a number that all have alike, by what earlier shares have proved, or else by its evidence."""
        value, powers = entries[0].value, {entry.power for entry in entries}
        power = self._proved.get(key, powers.pop() if len(powers) == 1 else 0)
        if power is None:
            raise AbreastError(
                f"{key[0]} is {value} on all workers, which may be a constant or made from the length of "
                "their equal shares. For a length, write x.size(0) in place of len(x); for a constant, give "
                "it as a tensor"
            )
        self._assumed.setdefault(key, power)
        counts = [column[0] for column in columns if len(set(column)) == 1]
        if power == 1 and (near := [count for count in counts if abs(value - count) < 0.01]):
            return value + near[0] * (len(entries) - 1)  # what keeps it from being 0 is added only once
        return value * len(entries) ** power  # type: ignore[no-any-return]

    def _prove(self, key: Key, power: int) -> None:
        if self._assumed.pop(key, power) != power:
            was, now = ("a constant", "a length") if power else ("a length", "a constant")
            raise AbreastError(
                f"{key[0]} was taken for {was} while all shares were equal, and has now proved to be {now}, "
                "so the updates so far were scaled wrongly. For a length, write x.size(0) in place of "
                "len(x); for a constant, give it as a tensor"
            )
        self._proved[key] = power


def _is_of_rows(entry: Entry, power: int) -> bool:
    """Say whether a number is a multiple of its part's rows, and no other count explains it."""
    count = entry.value**power if entry.value else 0
    others = [other for name, other in entry.counts.items() if not name.startswith(ROWS)]
    return count > 0 and math.isclose(count / entry.rows, round(count / entry.rows)) and count not in others


def _total_of(
    key: Key, values: list[float], columns: list[list[float]], may_be_floored: bool
) -> tuple[float, int]:
    """Find the count that numbers were made from, and make the same of its total. Return its power too.

    `columns` are the counts that the script has read, the latest first.
    """
    least = min(values)
    for column in columns if may_be_floored else ():
        if column != values and values == [max(count, least) for count in column]:
            return max(sum(column), least), 1  # it is max(count, 1)
    for power in (1, -1):
        if any(_is_in_proportion(values, column, power) for column in columns):
            return sum(value**power for value in values if value) ** power, power
    offsets = [
        values[0] - column[0]
        for column in columns
        if _are_equal([v - c for v, c in zip(values, column, strict=True)])
    ]
    if offsets and abs(offsets[0]) < 1:
        return sum(values) - offsets[0] * (len(values) - 1), 0
    if all(float(value).is_integer() for value in values) and not any(abs(offset) == 1 for offset in offsets):
        return sum(values), 0
    raise AbreastError(
        f"{key[0]} differs among the workers or micro-batches, as {least:.6g} and {max(values):.6g}, and is "
        "no plain count of their samples; keep it a tensor, or make it from a total of run.sum. To use each "
        "worker's own, put the line inside `with run.per_worker():`"
    )


def _is_in_proportion(values: list[float], counts: list[float], power: int) -> bool:
    pairs = [(value, count) for value, count in zip(values, counts, strict=True) if value or count]
    return all(value and count for value, count in pairs) and _are_equal(
        [value / count**power for value, count in pairs]
    )


def _are_equal(numbers: list[float]) -> bool:
    return all(math.isclose(number, numbers[0], rel_tol=1e-9, abs_tol=1e-13) for number in numbers)
