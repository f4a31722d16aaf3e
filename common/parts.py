"""Finding the part that a setting names: a strategy, a codec or an aggregator.

`--compress int8` is the class in `int8.py`. So a new part is one file, and its name in the setting.
"""

from importlib import import_module
from typing import TypeVar

T = TypeVar("T")


def find_part(package: str, name: str, base: type[T]) -> type[T]:
    """The one subclass of `base` that the file `name` in `package` defines."""
    module = import_module(f".{name.replace('-', '_')}", package)
    classes = (value for value in vars(module).values() if isinstance(value, type))
    [part] = (c for c in classes if issubclass(c, base) and c.__module__ == module.__name__)
    return part
