"""Find the class of a strategy, compression method, aggregator or statistic by its module's name.

`--compress int8` is the class in `int8.py`. So a new method needs only one file, and its name among
the setting's choices.
"""

from importlib import import_module
from typing import TypeVar

T = TypeVar("T")


def find_part(package: str, name: str, base: type[T]) -> type[T]:
    """Return the one subclass of `base` that the module `name` in `package` defines."""
    module = import_module(f".{name.replace('-', '_')}", package)
    classes = (value for value in vars(module).values() if isinstance(value, type))
    [part] = (c for c in classes if issubclass(c, base) and c.__module__ == module.__name__)
    return part
