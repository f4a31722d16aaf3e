"""Copy a user's model so that the copy behaves like the original.

`copy.deepcopy` alone fails, or gives a wrong copy, for a model that has:

- a computed tensor as an attribute, as after weight_norm or pruning;
- a lock, an open file or a generator as an attribute;
- parameters that share memory, which it would separate;
- lazy buffers or TorchScript parameters, which it would leave tied to the original's;
- a lambda or a hook that has captured a layer, and would go on using the original layer.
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

Memo = dict[int, Any]  # As in `copy.deepcopy`: it maps an object's id to that object's copy.


class ModelCopier:
    """A model factory that returns a fresh copy of the given model on each call."""

    def __init__(self, model: nn.Module) -> None:
        self._model = copy_model(model).cpu()

    def __call__(self) -> nn.Module:
        """Return a new copy of the model, on the CPU."""
        return copy_model(self._model)

    def __getstate__(self) -> object:
        if _parameters_sharing_memory(self._model):  # Pickling would separate them.
            raise pickle.PicklingError("some of its parameters share their memory")
        return vars(self)


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy of a model. Uncopyable attributes, such as locks, are shared."""
    try:
        with suppress(Exception):
            return _deep_copy(model, {})
        attributes = (value for module in model.modules() for value in vars(module).values())
        shared = {id(value): value for value in attributes if not _can_copy(value, model)}
        return _deep_copy(model, shared)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}). Give a function that "
            "builds it."
        ) from error


def detached_copy(value: Any) -> Any:
    """Return a deep copy of any value, in which every tensor is detached from autograd's graph."""
    with _DetachOnDeepCopy():
        return copy.deepcopy(value)


class _DetachOnDeepCopy(TorchFunctionMode):
    """While it is active, `copy.deepcopy` also works on computed tensors and lazy buffers."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and isinstance(args[0], nn.UninitializedBuffer):
            lazy: Any = args[0]
            return type(lazy)(device=lazy.device, dtype=lazy.dtype)
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _deep_copy(model: nn.Module, memo: Memo) -> nn.Module:
    with _DetachOnDeepCopy():
        # deepcopy preserves shared memory between plain tensors, but not between parameters.
        for parameter in _parameters_sharing_memory(model):
            values = copy.deepcopy(parameter.detach(), memo)
            memo[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
        result = copy.deepcopy(model, memo)
    for parameter in result.parameters():
        if not parameter.is_leaf:  # TorchScript clones its parameters, which links them.
            parameter.detach_().requires_grad_()
    for module in result.modules():
        for container in vars(module), *vars(module).values():
            _rebind_functions_in(container, memo)
    return result


def _can_copy(attribute: object, model: nn.Module) -> bool:
    """Return whether `copy.deepcopy` works on one attribute of a model.

    Any of the model's layers or parameters that the attribute refers to are skipped in this test.
    """
    model_parts = {id(part): part for part in (*model.modules(), *model.parameters())}
    try:
        with _DetachOnDeepCopy():
            copy.deepcopy(attribute, model_parts)
    except Exception:
        return False
    return True


def _parameters_sharing_memory(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters whose storage is also that of another parameter."""
    addresses = {
        parameter: parameter.untyped_storage().data_ptr()
        for parameter in model.parameters()
        if type(parameter) is nn.Parameter
        and parameter.is_cpu
        and parameter.numel()
        and parameter.layout == torch.strided
    }
    users = Counter(addresses.values())
    return [parameter for parameter, address in addresses.items() if users[address] > 1]


def _rebind_functions_in(container: Any, memo: Memo) -> None:
    """Make the functions in a copied model's list or dict refer to the copy's layers.

    A value that is neither a list nor a dict is ignored.
    """
    if not isinstance(container, list | dict):
        return
    keys = list(container) if isinstance(container, dict) else range(len(container))
    for key in keys:
        if isinstance(container[key], FunctionType):
            container[key] = _rebind_function(container[key], memo)


def _rebind_function(function: FunctionType, memo: Memo) -> FunctionType:
    """Return a function whose closure and defaults refer to a copied model, not to the original.

    `memo` is `copy.deepcopy`'s map from the original objects to their copies.
    """

    def copy_of(value: object) -> object:
        return memo.get(id(value), value)

    def rebind_cell(cell: CellType) -> CellType:
        with suppress(ValueError):  # The cell is empty.
            if copy_of(cell.cell_contents) is not cell.cell_contents:
                return CellType(copy_of(cell.cell_contents))
        return cell

    old_cells = function.__closure__ or ()
    old_defaults = function.__defaults__ or ()
    cells = tuple(map(rebind_cell, old_cells))
    defaults = tuple(map(copy_of, old_defaults))
    if all(map(operator.is_, cells + defaults, old_cells + old_defaults)):
        return function
    rebound = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    rebound.__qualname__ = function.__qualname__
    vars(rebound).update(vars(function))
    return rebound
