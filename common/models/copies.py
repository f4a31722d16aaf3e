"""Copies of a user's model that behave as it does. `copy.deepcopy` alone fails or errs on:

- a computed tensor that a layer keeps, as after weight_norm or pruning;
- a lock, an open file or a generator among its attributes;
- parameters that share their memory, which it would set apart;
- lazy buffers, and TorchScript's parameters, which it would leave tied to the original's;
- a lambda or a hook that has captured a layer, and would go on using the original's.
"""

import copy
import operator
import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError

Memo = dict[int, Any]  # deepcopy's: under an object's id, that object's copy


class Copier:
    """A function that builds a model, by copying one."""

    def __init__(self, model: nn.Module) -> None:
        self._model = copied(model).cpu()

    def __call__(self) -> nn.Module:
        return copied(self._model)

    def __getstate__(self) -> object:
        if _sharing(self._model):
            raise pickle.PicklingError("some of its parameters share their memory")
        return vars(self)


def copied(model: nn.Module) -> nn.Module:
    try:
        with suppress(Exception):
            return _copy(model, {})
        held = (value for module in model.modules() for value in vars(module).values())
        return _copy(model, {id(value): value for value in held if not _can_copy(value, model)})
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}). Give a function that "
            "builds it."
        ) from error


def detached(nest: Any) -> Any:
    """A copy in which no tensor has a history."""
    with _Detaching():
        return copy.deepcopy(nest)


def _copy(model: nn.Module, memo: Memo) -> nn.Module:
    with _Detaching():
        for parameter in _sharing(model):  # The copy of a plain tensor keeps what it shares.
            values = copy.deepcopy(parameter.detach(), memo)
            memo[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
        twin = copy.deepcopy(model, memo)
    for parameter in twin.parameters():
        if not parameter.is_leaf:
            parameter.detach_().requires_grad_()
    for module in twin.modules():
        for holder in vars(module), *vars(module).values():
            _rebind_in(holder, memo)
    return twin


def _can_copy(value: object, model: nn.Module) -> bool:
    try:
        with _Detaching():
            copy.deepcopy(
                value, {id(each): each for each in (*model.modules(), *model.parameters())}
            )
    except Exception:
        return False
    return True


class _Detaching(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and isinstance(args[0], nn.UninitializedBuffer):
            lazy: Any = args[0]
            return type(lazy)(device=lazy.device, dtype=lazy.dtype)
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _sharing(model: nn.Module) -> list[nn.Parameter]:
    """The parameters whose memory is also another's."""
    plain = [p for p in model.parameters() if type(p) is nn.Parameter and p.is_cpu and p.numel()]
    starts = {p: p.untyped_storage().data_ptr() for p in plain if p.layout == torch.strided}
    users = Counter(starts.values())
    return [parameter for parameter, start in starts.items() if users[start] > 1]


def _rebind_in(holder: Any, memo: Memo) -> None:
    places = range(len(holder)) if isinstance(holder, list) else ()
    for key in list(holder) if isinstance(holder, dict) else places:
        if isinstance(holder[key], FunctionType):
            holder[key] = _rebound(holder[key], memo)


def _rebound(function: FunctionType, memo: Memo) -> FunctionType:
    """The function, with the copies of whatever it has captured of the model."""

    def twin(value: object) -> object:
        return memo.get(id(value), value)

    def cell(old: CellType) -> CellType:
        with suppress(ValueError):  # It is empty.
            if twin(old.cell_contents) is not old.cell_contents:
                return CellType(twin(old.cell_contents))
        return old

    old_cells, old_defaults = function.__closure__ or (), function.__defaults__ or ()
    cells, defaults = tuple(map(cell, old_cells)), tuple(map(twin, old_defaults))
    if all(map(operator.is_, cells + defaults, old_cells + old_defaults)):
        return function
    new = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
    new.__kwdefaults__, new.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(new).update(vars(function))
    return new
