"""Finding a strategy, a codec, an aggregator or a statistic by the name of its module.

`--compress int8` is the class in `int8.py`. So a new part is one file, and its name in the setting.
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
