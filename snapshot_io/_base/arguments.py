"""Checks on the arguments of public functions."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def listing_its_options(function: Callable[P, T]) -> Callable[P, T]:
    """For a function with many keyword options: a misspelt one gets the list of the right ones."""
    parameters = inspect.signature(function).parameters
    known = ", ".join(name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY)

    @functools.wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> T:
        for name in options:
            if name not in parameters:
                raise TypeError(f"There is no option {name!r}. The options are {known}.")
        return function(*arguments, **options)

    return checked


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}, not {number}")
    return number


def numbers(name: str, values: Any) -> list[float]:
    """Finite ones, in a list or the like."""
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of numbers, not {values!r}")
    values = list(values)
    if any(isinstance(value, bool | str | bytes) or not hasattr(value, "__float__") for value in values):
        raise TypeError(f"{name} must be a list of numbers, not {values!r}")
    floats = list(map(float, values))
    if not all(map(math.isfinite, floats)):
        raise ValueError(f"{name} must be finite, not {floats}")
    return floats


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """One of `choices`, given in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value.lower()
