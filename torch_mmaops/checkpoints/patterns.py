"""Matches layer names against a config's regular expressions, in bounded time."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import regex

from torch_mmaops.checkpoints.settings import Entry

Value = TypeVar("Value")

# The CPU time that a table may spend. A match normally takes a few microseconds.
_INITIAL_BUDGET_SECONDS = 1.0
_BUDGET_SECONDS_PER_MATCH = 1e-4
_MAX_REPEAT_COUNT = 10_000  # `regex` unrolls `{n}` as it compiles, with no timeout.


def translate_glob(glob: str) -> str:
    return re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") + "$"


def _find_required_digits(pattern: str) -> str:
    """Returns digits that every match contains, or "": "7" for `.*\\.7\\.(q|k)_proj`."""
    if re.search(r"\\[0-9xuUNQ]|\(\?[a-zA-Z#]|\[\^?\]|\[:", pattern):
        return ""
    literals, replaced_count = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", ".", pattern), 1
    while replaced_count:
        literals, replaced_count = re.subn(r"\([^()]*\)", ".", literals)
    literals = re.sub(r".([*?]|\{[^}]*\})", ".", literals)
    return "" if "|" in literals else max(re.findall(r"\d+", literals), key=len, default="")


def _list_digit_substrings(name: str) -> Iterator[str]:
    yield ""
    for digits in re.findall(r"\d+", name):
        yield from (digits[i:j] for j in range(len(digits) + 1) for i in range(j))


def _compile_pattern(pattern: str, entry: Entry) -> "regex.Pattern[str]":
    repeat_counts = (max(int(count), 1) for count in re.findall(r"\{(\d{1,18})", pattern))
    if math.prod(repeat_counts) > _MAX_REPEAT_COUNT:
        raise ValueError(f"the pattern {pattern!r} of {entry} has too many repetitions")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"the pattern {pattern!r} of {entry} is invalid: {error}") from None


class PatternTable(Generic[Value]):
    """An ordered map from patterns, which match at the start of a name, to values.

    Patterns are indexed by their digits, so a config with one pattern per layer takes linear time.
    """

    def __init__(self, rules: Iterable[tuple[str, Entry, Value]]) -> None:
        """Each rule is a pattern, its location for error messages, and its value."""
        self._rules = [(_compile_pattern(x, entry), entry, value) for x, entry, value in rules]
        self._indices_by_digits = defaultdict(list)
        for index, (pattern, _, _) in enumerate(self._rules):
            self._indices_by_digits[_find_required_digits(pattern.pattern)].append(index)
        self._budget_seconds = _INITIAL_BUDGET_SECONDS

    def _matches(self, index: int, name: str) -> bool:
        pattern, entry, _ = self._rules[index]
        start = time.thread_time()
        try:
            match = pattern.match(name, timeout=max(self._budget_seconds, 0))
        except TimeoutError:
            raise ValueError(
                f"the pattern {pattern.pattern!r} of {entry} timed out while matching {name}"
            ) from None
        self._budget_seconds += _BUDGET_SECONDS_PER_MATCH - (time.thread_time() - start)
        return match is not None

    def find_values(self, names: Iterable[str]) -> list[Value]:
        """Returns the values of the patterns that match any of `names`, in the table's order."""
        indices = {
            index
            for name in set(names)
            for digits in set(_list_digit_substrings(name))
            for index in self._indices_by_digits.get(digits, ())
            if self._matches(index, name)
        }
        return [self._rules[index][2] for index in sorted(indices)]
