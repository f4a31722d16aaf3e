"""What a model holds outside its state_dict, such as a step counter or a non-persistent buffer.

It is never sent, and belongs to one client. So each turn begins from the values of the new model,
overlaid with those that this client's last counted turn had changed. That keeps virtual clients
that share a model object apart, and lets a restarted client go on as if it had never stopped.

The values are pickled, but a stored pickle cannot name any code to run. It refers to classes and
functions by their places in a table, which has only those that the new model's attributes use.
"""

import io
import pickle
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..common.updates.weights import decode, encode

Key = tuple[str, str]  # a module's name, and its attribute's
PYTORCHS = frozenset(vars(nn.Module()))
# An attribute that starts as None may come to hold one of these.
COMMON = (np.zeros(1), np.float64(0), deque[int](), OrderedDict[int, int](), random.Random(0))


class Attributes:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._modules, self._table = dict(model.named_modules()), _Table(model, device)
        self._table.dumps(COMMON)
        found = self._all()
        self._first = {key: self._table.dumps(value) for key, value in found.items()}
        self._untracked = {key for key, packed in self._first.items() if packed is None}
        self._first_whole = self._table.dumps(self._tracked())
        self._fixed = {key: value for key, value in found.items() if _is_immutable(value)}
        self._table.closed = True

    def changes(self) -> bytes:
        """The attributes that differ from the new model's. Empty if none does."""
        changed = {k: v for k, v in self._changed().items() if self._table.dumps(v) is not None}
        return (changed and self._table.dumps(changed)) or b""

    def changed_names(self) -> list[str]:
        return [".".join(filter(None, key)) for key in self._changed()]

    def restore(self, changes: bytes) -> None:
        """Make them the new model's again, but for these `changes`."""
        gone = self._first.keys() - self._untracked - self._all().keys()
        if stale := self._changed().keys() | gone:
            first = self._table.loads(self._first_whole or b"")
            self._set({key: first[key] for key in stale & first.keys()})
            for module, name in stale - first.keys():
                delattr(self._modules[module], name)
        if changes:
            self._set(self._table.loads(changes))

    def _changed(self) -> dict[Key, Any]:
        dumps, now = self._table.dumps, self._tracked()
        if all(value is self._fixed.get(key, self) for key, value in now.items()):
            return {}  # as with most models
        if dumps(now) == self._first_whole:
            return {}
        return {key: value for key, value in now.items() if dumps(value) != self._first.get(key, 0)}

    def _tracked(self) -> dict[Key, Any]:
        """Without those that cannot be copied at all, such as a lock or an open file."""
        return {key: value for key, value in self._all().items() if key not in self._untracked}

    def _all(self) -> dict[Key, Any]:
        found: dict[Key, Any] = {}
        for path, module in self._modules.items():
            own, unsaved = vars(module), sorted(module._non_persistent_buffers_set)
            found |= {(path, name): own[name] for name in sorted(own.keys() - PYTORCHS)}
            found |= {(path, name): getattr(module, name, None) for name in unsaved}
        return found

    def _set(self, values: Mapping[Key, Any]) -> None:
        for (path, name), value in values.items():
            module = self._modules[path]
            (module._buffers if name in module._buffers else vars(module))[name] = value


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or type(value) in (bool, int, float, str)


class _Table:
    """Pickling in which code, and the model's own modules and tensors, are only referred to."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.closed, self._device = False, device
        self._things: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._namesakes = Counter[str]()
        for name, thing in [*model.named_modules(), *model.state_dict(keep_vars=True).items()]:
            if isinstance(thing, nn.Module | Tensor):
                self._enter(name, thing)

    def dumps(self, value: object) -> bytes | None:
        """None if it cannot be pickled, or needs code that is not in the table."""
        table, file = self, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: object) -> object:
                return table._refer(thing)

        with suppress(Exception):
            Pickler(file, 4).dump(value)
            return file.getvalue()
        return None

    def loads(self, content: bytes) -> Any:
        table = self

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> object:
                return table._resolve(reference)

            def find_class(self, module: str, name: str) -> Any:
                raise pickle.UnpicklingError(f"a client's stored state names {module}.{name}")

        return Unpickler(io.BytesIO(content)).load()

    def _refer(self, thing: object) -> object:
        if name := self._names.get(id(thing)):
            return name
        if isinstance(thing, Tensor):
            return encode({"values": thing.detach().cpu().contiguous()}), thing.is_cpu
        if not (callable(thing) or isinstance(thing, torch.dtype)):
            return None
        if self.closed:
            raise pickle.PicklingError("it is not in the table")
        return self._enter(getattr(thing, "__qualname__", type(thing).__name__), thing)

    def _resolve(self, reference: str | tuple[bytes, bool]) -> object:
        if isinstance(reference, str):
            return self._things[reference]
        values = decode(reference[0])["values"].clone()
        return values if reference[1] else values.to(self._device)

    def _enter(self, name: str, thing: object) -> str:
        self._namesakes[name] += 1
        name = f"{name} {self._namesakes[name]}"
        self._things[name], self._names[id(thing)] = thing, name
        return name
