from typing import Any  # shim

from .setup import run_statement  # shim


def statement_of(run: Any) -> Any:  # shim
    return run_statement(run.experiment, run.budget, run.sample_counts.samples)  # shim
