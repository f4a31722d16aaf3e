"""A strategy's own settings, which it declares in a nested class:

    class Mine(FedAvg):
        class Options:
            beta: float = 0.5

The setting `option` holds their values as text, so that it can be stored, sent and shown by code
that never imports the strategy. This module converts between that text and the declared types.
"""

from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic_core import from_json

from ..errors import InputError
from ..settings.methods import split_options
from ..text import did_you_mean, format_list, sanitize


def option_names(strategy_class: type) -> list[str]:
    """Return the names of the options that a strategy declares."""
    return list(_options_model(strategy_class).model_fields)


def parse_options(strategy_class: type, text: str | None) -> BaseModel:
    """Return all of a strategy's options, with the values in `text` or else their defaults.

    Raises InputError if an option is unknown or missing, or if a value does not fit its type.
    """
    model = _options_model(strategy_class)
    strategy = strategy_class.__name__
    names = list(model.model_fields)
    given = split_options(text)
    if unknown := [name for name in given if name not in names]:
        known = f"It has {format_list(names, 20)}." if names else "It declares no class Options."
        suggestion = did_you_mean(unknown[0], names)
        raise InputError(f"{strategy} has no option {unknown[0]}. {known}{suggestion}")

    values: dict[str, Any] = dict(given)
    for name, value in given.items():
        annotation = model.model_fields[name].annotation
        if value == "null" and annotation is not str:
            values[name] = None
        elif annotation not in (str, str | None, int, float):  # pydantic parses numbers itself.
            with suppress(ValueError):  # A word such as `mean` is not JSON, and stays text.
                values[name] = from_json(value)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else ""
        cause = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
        if name in given:
            raise InputError(f"option {name} is {sanitize(given[name])}: {cause}.") from None
        if problem["type"] == "missing":
            raise InputError(f"{strategy} needs a value, as in --option {name}=VALUE.") from None
        raise InputError(f"{strategy}.Options {name} is not valid: {cause}.") from None


def _options_model(strategy_class: type) -> type[BaseModel]:
    """Return a pydantic model with the fields of a strategy's `Options`."""
    declared: type = getattr(strategy_class, "Options", object)
    if issubclass(declared, BaseModel):
        return declared
    types = get_type_hints(declared, include_extras=True)
    for name, value in vars(declared).items():
        if isinstance(value, int | float | str | None) and name not in types and name[0] != "_":
            raise InputError(
                f"{strategy_class.__name__}.Options.{name} needs a type, as in {name}: "
                f"{type(value).__name__} = {value!r}."
            )
    fields: dict[str, Any] = {
        name: (annotation, getattr(declared, name, ...)) for name, annotation in types.items()
    }
    config = ConfigDict(allow_inf_nan=False, validate_default=True, protected_namespaces=())
    return create_model("Options", __config__=config, **fields)
