from .methods import is_strategy_path as is_own_class  # noqa  # shim
