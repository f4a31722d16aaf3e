"""Saving and restoring the state that a model holds outside its state_dict.

Examples are a step counter or a non-persistent buffer. Such state is never sent, and belongs to one
client. So each round starts from the values of a new model, overlaid with those that the client
changed in its last accepted round. That keeps virtual clients apart although they share one model
object, and lets a restarted client go on as if it had never stopped.

The values are pickled, but a stored pickle cannot name any code to run. It refers to classes and
functions by their keys in a table, which holds only those that a new model's attributes use.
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

Key = tuple[str, str]  # The name of a submodule, and the name of one of its attributes.
BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module()))
# An attribute that starts as None may later hold a value of one of these types.
COMMON_VALUES = (
    np.zeros(1),
    np.float64(0),
    deque[int](),
    OrderedDict[int, int](),
    random.Random(0),
)


class ModelAttributes:
    """Tracks how a model's attributes outside its state_dict differ from their initial values."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._modules = dict(model.named_modules())
        self._pickler = _RestrictedPickler(model, device)
        self._pickler.dumps(COMMON_VALUES)  # This enters their classes in the table.
        values = self._all()
        self._initial = {key: self._pickler.dumps(value) for key, value in values.items()}
        self._untracked = {key for key, pickled in self._initial.items() if pickled is None}
        # One pickle of all values keeps any references that they share.
        self._initial_together = self._pickler.dumps(self._tracked())
        self._immutable = {key: value for key, value in values.items() if _is_immutable(value)}
        self._pickler.is_closed = True

    def changes(self) -> bytes:
        """Serialize the changed attributes outside a model's state_dict, or return b""."""
        dumps = self._pickler.dumps
        changed = {key: value for key, value in self._changed().items() if dumps(value) is not None}
        return (dumps(changed) or b"") if changed else b""

    def changed_names(self) -> list[str]:
        """Return the dotted names of the model's attributes that changed since it was built."""
        return [".".join(filter(None, key)) for key in self._changed()]

    def restore(self, changes: bytes) -> None:
        """Reset a model's attributes outside its state_dict, then apply the saved `changes`."""
        deleted = self._initial.keys() - self._untracked - self._all().keys()
        if stale := self._changed().keys() | deleted:
            initial = self._pickler.loads(self._initial_together or b"")
            self._set({key: initial[key] for key in stale & initial.keys()})
            for module, name in stale - initial.keys():
                delattr(self._modules[module], name)
        if changes:
            self._set(self._pickler.loads(changes))

    def _changed(self) -> dict[Key, Any]:
        """Return the model's attributes that are new, or that differ from their initial values."""
        dumps = self._pickler.dumps
        current = self._tracked()
        # Most models hold only constants, which need no pickling to be compared.
        immutable = self._immutable
        if all(key in immutable and value is immutable[key] for key, value in current.items()):
            return {}
        if dumps(current) == self._initial_together:
            return {}
        return {
            key: value
            for key, value in current.items()
            if key not in self._initial or dumps(value) != self._initial[key]
        }

    def _tracked(self) -> dict[Key, Any]:
        """Return the model's custom attributes, except uncopyable ones such as a lock or a file."""
        return {key: value for key, value in self._all().items() if key not in self._untracked}

    def _all(self) -> dict[Key, Any]:
        """Return every custom attribute and non-persistent buffer of every submodule."""
        values: dict[Key, Any] = {}
        for path, module in self._modules.items():
            for name in sorted(vars(module).keys() - BUILT_IN_ATTRIBUTES):
                values[path, name] = vars(module)[name]
            for name in sorted(module._non_persistent_buffers_set):
                values[path, name] = getattr(module, name, None)
        return values

    def _set(self, values: Mapping[Key, Any]) -> None:
        """Write attributes directly, so that `Module.__setattr__` registers nothing new."""
        for (path, name), value in values.items():
            module = self._modules[path]
            if name in module._buffers:
                module._buffers[name] = value
            else:
                vars(module)[name] = value


def _is_immutable(value: object) -> bool:
    """Return whether `value` is None, a number, a string, or a tuple of such values."""
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or type(value) in (bool, int, float, str)


class _RestrictedPickler:
    """A pickler whose pickles cannot import any code when they are loaded.

    It keeps a registry of classes, functions, and the model's layers and tensors. A pickle stores
    only an object's key in that registry. Pickling adds each new class or function to the registry
    until `is_closed` is set, and refuses it from then on.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.is_closed = False
        self._device = device
        self._objects: dict[str, object] = {}
        self._keys_by_id: dict[int, str] = {}
        self._name_counts = Counter[str]()
        for name, part in [*model.named_modules(), *model.state_dict(keep_vars=True).items()]:
            if isinstance(part, nn.Module | Tensor):
                self._register(name, part)

    def dumps(self, value: object) -> bytes | None:
        """Pickle a value. Return None on failure, or if it needs code that is not registered."""
        to_reference = self._to_reference

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> object:
                return to_reference(value)

        with suppress(Exception):
            file = io.BytesIO()
            Pickler(file, protocol=4).dump(value)
            return file.getvalue()
        return None

    def loads(self, content: bytes) -> Any:
        """Unpickle a value. A pickle that names a class or function by import is refused."""
        from_reference = self._from_reference

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> object:
                return from_reference(reference)

            def find_class(self, module: str, name: str) -> Any:
                raise pickle.UnpicklingError(f"a client's stored state names {module}.{name}")

        return Unpickler(io.BytesIO(content)).load()

    def _to_reference(self, value: object) -> object:
        """Return the placeholder to pickle in place of a value, or None to pickle it normally.

        A class, a function or a layer of the model is replaced by its key in this pickler's
        registry. A tensor that is not registered is replaced by its bytes.
        """
        if key := self._keys_by_id.get(id(value)):
            return key
        if isinstance(value, Tensor):
            return encode({"values": value.detach().cpu().contiguous()}), value.is_cpu
        if not (callable(value) or isinstance(value, torch.dtype)):
            return None
        if self.is_closed:
            raise pickle.PicklingError("it is not in the table")
        return self._register(getattr(value, "__qualname__", type(value).__name__), value)

    def _from_reference(self, reference: str | tuple[bytes, bool]) -> object:
        """Turn a placeholder in a pickle back into the object that it stands for.

        A placeholder is either the key of a registered object, such as a class, or a tensor's
        bytes.
        """
        if isinstance(reference, str):
            return self._objects[reference]
        content, is_cpu = reference
        tensor = decode(content)["values"].clone()
        return tensor if is_cpu else tensor.to(self._device)

    def _register(self, name: str, value: object) -> str:
        """Add an object, such as a class, to this pickler's registry, and return its unique key.

        Pickles store that key in place of the object.
        """
        self._name_counts[name] += 1
        key = f"{name} {self._name_counts[name]}"
        self._objects[key] = value
        self._keys_by_id[id(value)] = key
        return key
