"""Hashing the model, the functions and the strategy that a Python program passes to fedloom.

The program's file cannot be hashed: it may be a notebook, and it holds settings such as `rounds`
that may change. So the objects are hashed. A user's function is its bytecode, together with the
globals and captured variables that it reads. A user's object is its class and its attributes. A
library's function or object is only its name, except that a layer or a loss adds its arguments.

What a run changes by itself must stay out of the hash, or a second call could not resume the first.
So a variable that the code assigns to is left out, and so are the lists, dicts and tensors of code
that changes any in place. A model's weights are left out too, since a program that sets no seed
draws new ones each time, and a resumed run takes its weights from the checkpoint.
"""

import dis
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ..data.item_stats import to_flat_tensor
from ..models.deep_copy import ModelCopier
from .parts import digest_of
from .source_files import is_installed

# Bytecode and the attributes of layers differ between versions, so only hashes from the same
# versions can be compared.
RUNTIME = "Python {}.{}, PyTorch {}.{}".format(*sys.version_info[:2], *torch.__version__.split("."))

MAX_DEPTH = 60
SCALARS = (bool, int, float, complex, str, bytes, range, Enum, np.generic, torch.dtype)
MUTABLE = (list, dict, set, Tensor, np.ndarray)
GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME")
ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
ITEM_CHANGES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
CHANGING_METHODS = frozenset(
    ("append", "extend", "insert", "pop", "remove", "clear", "add", "update", "setdefault")
)
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def digest_of_object(value: object, *, is_model: bool = False) -> str:
    """Return a hash of a Python object's code and attributes, to detect a change on resume.

    With `is_model`, the tensors of its layers are left out.
    """
    return _ObjectHasher(is_model).digest(value)


@dataclass(frozen=True)
class _Usage:
    """What the bytecode of some functions shows about their use of variables.

    It records the names that they use, the names that they assign to, and whether they change any
    object in place, such as a list or a tensor.
    """

    names: frozenset[str]  # Of globals and of attributes.
    global_names: frozenset[str]
    assigned: frozenset[str]
    changes_in_place: bool

    @classmethod
    def of(cls, functions: Iterable[FunctionType]) -> "_Usage":
        codes = [code for function in functions for code in _nested_code(function.__code__)]
        steps = [step for code in codes for step in dis.get_instructions(code)]
        names = frozenset(name for code in codes for name in code.co_names)
        # PyTorch's in-place methods end with one underscore.
        in_place = any(name.endswith("_") and not name.startswith("_") for name in names)
        return cls(
            names=names,
            global_names=frozenset(step.argval for step in steps if step.opname in GLOBAL_READS),
            assigned=frozenset(step.argval for step in steps if step.opname in ASSIGNMENTS),
            changes_in_place=in_place
            or bool(names & CHANGING_METHODS)
            or any(step.opname in ITEM_CHANGES for step in steps),
        )

    def constants(self, variables: Mapping[str, object]) -> dict[str, object]:
        """Filter `variables` down to those that the analyzed functions cannot have changed.

        A variable is dropped if the functions assign to it. If they change any object in place, all
        mutable values, such as lists and tensors, are dropped too.
        """
        return {
            name: value
            for name, value in variables.items()
            if name not in self.assigned
            and not (self.changes_in_place and isinstance(value, MUTABLE))
        }


class _ObjectHasher:
    """Hashes one Python object, and the user's functions, classes and values that it refers to."""

    def __init__(self, is_model: bool) -> None:
        self._is_model = is_model
        self._depth = 0
        # By id. Each entry holds its object, so that the id cannot be given to another one.
        self._known: dict[int, tuple[object, str]] = {}

    def digest(self, value: object) -> str:
        if value is None or isinstance(value, SCALARS):
            return ascii(value)
        if id(value) in self._known:
            return self._known[id(value)][1]
        if self._depth == MAX_DEPTH:
            return ""
        self._known[id(value)] = value, ""  # This is what a circular reference finds.
        self._depth += 1
        digest = digest_of(*self._describe(value))
        self._depth -= 1
        self._known[id(value)] = value, digest
        return digest

    def _describe(self, value: object) -> Iterator[str | bytes]:
        if isinstance(value, tuple | list):
            yield from map(self.digest, value)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, dict):
            for key, item in value.items():
                yield self.digest(key) + self.digest(item)
        elif isinstance(value, Tensor | np.ndarray):
            is_trained = isinstance(value, Tensor) and value.requires_grad
            if not is_trained and (flat := to_flat_tensor(value)) is not None:
                yield flat.view(torch.uint8).numpy().tobytes()
        elif isinstance(value, partial):
            yield self.digest((value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            yield self.digest((value.__func__, value.__self__))
        elif isinstance(value, CodeType):
            # An instruction has its constant's value, so a docstring's place does not matter.
            for step in dis.get_instructions(value):
                yield step.opname + self.digest(step.argval)
        elif isinstance(value, FunctionType):
            yield from self._describe_function(value)
        elif isinstance(value, BuiltinFunctionType | ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield from self._describe_class(value)
        else:
            yield self.digest(type(value))
            yield self.digest(self._attributes(value))

    def _describe_function(self, function: FunctionType) -> Iterator[str]:
        if not _is_users_function(function):
            yield function.__qualname__
            yield self.digest(getattr(function, "__wrapped__", None))  # As under torch.no_grad().
            return
        code = function.__code__
        usage = _Usage.of([function])
        variables = _select(function.__globals__, usage.global_names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
        defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
        variables |= {f"default {name}": value for name, value in defaults.items()}

        yield self.digest(code)
        for value in usage.constants(variables).values():
            yield self._digest_used_part(value, usage, visited=())

    def _digest_used_part(self, value: object, usage: _Usage, visited: tuple[int, ...]) -> str:
        """Hash the value of a variable that the user's code reads.

        If the value is one of the user's Python modules or a namespace, such as parsed arguments,
        only the attributes that the code uses are hashed.
        """
        is_users_module = isinstance(value, ModuleType) and _is_users_module(value.__name__)
        if not (is_users_module or isinstance(value, Namespace | SimpleNamespace)):
            return self.digest(value)
        if id(value) in visited:
            return ""
        used = usage.constants(_select(vars(value), usage.names)).values()
        visited = *visited, id(value)
        return digest_of(*(self._digest_used_part(each, usage, visited) for each in used))

    def _describe_class(self, cls: type) -> Iterator[str]:
        if not _is_users_module(cls.__module__):
            yield cls.__qualname__
            return
        yield self.digest(cls.__bases__)
        methods = _methods(cls)
        yield self.digest(methods)
        # Python itself adds attributes such as __slotnames__ to a class when it is first copied.
        members = {name: each for name, each in vars(cls).items() if not name.startswith("__")}
        yield self.digest(_Usage.of(methods.values()).constants(members))

    def _attributes(self, value: object) -> Mapping[str, object]:
        """Return an object's attributes to hash, without those that change as it is used."""
        attributes = dict(sorted(getattr(value, "__dict__", {}).items()))
        if isinstance(value, BaseModel):
            return value.model_dump(exclude_defaults=True)
        if isinstance(value, ModelCopier | Namespace | SimpleNamespace):
            return attributes
        own_classes = [cls for cls in type(value).__mro__ if _is_users_module(cls.__module__)]
        if not (own_classes or isinstance(value, nn.Module)):
            return {}
        if not own_classes:  # A library's layer keeps its arguments in public attributes.
            attributes = {
                name: each
                for name, each in attributes.items()
                if not (name.startswith("_") or isinstance(each, MUTABLE))
            }
        if isinstance(value, nn.Module):
            attributes = self._layer_attributes(value, attributes)
        methods = (_methods(cls).items() for cls in own_classes)
        later = (method for each in methods for name, method in each if "init__" not in name)
        return _Usage.of(later).constants(attributes)

    def _layer_attributes(
        self, layer: nn.Module, attributes: Mapping[str, object]
    ) -> dict[str, object]:
        """Return the attributes and child layers that go into the hash of a PyTorch module.

        The tensors of a trainable module are left out, since training changes them. The tensors of
        any other module, such as the class weights of a loss function, are included.
        """
        kept = {name: each for name, each in attributes.items() if name not in MODULE_INTERNALS}
        if self._is_model or next(layer.parameters(), None) is not None:
            kept = {name: each for name, each in kept.items() if not isinstance(each, Tensor)}
        else:  # A loss keeps its class weights in a buffer.
            kept |= dict(layer.named_buffers(recurse=False))
        return kept | {"children": tuple(layer.named_children())}


def _select(variables: Mapping[str, object], names: frozenset[str]) -> dict[str, object]:
    """Return the variables that have one of these names, in a fixed order."""
    return {name: variables[name] for name in sorted(names) if name in variables}


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _methods(cls: type) -> dict[str, FunctionType]:
    """Return the functions that a class itself defines, also as properties or static methods."""
    methods = {}
    for name, member in sorted(vars(cls).items()):
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, FunctionType):
            methods[name] = member
    return methods


def _is_users_function(function: FunctionType) -> bool:
    """Return whether the user wrote a function. A decorator may have changed its `__module__`."""
    return _is_users_module(str(function.__globals__.get("__name__")))


def _is_users_module(name: str) -> bool:
    """Return whether the module of this name is neither fedloom, nor Python, nor a library."""
    top = name.partition(".")[0]
    if top == "fedloom":
        return False
    if name == "__main__":
        return True
    file = getattr(sys.modules.get(name) or sys.modules.get(top), "__file__", None)
    return _is_users_file(file) if file else top not in sys.stdlib_module_names


@cache
def _is_users_file(file: str) -> bool:
    return not is_installed(Path(file).resolve())
