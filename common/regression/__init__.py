"""The mathematics of a regression on a table: its terms, its likelihood and its coefficients.

Nothing here knows about sites. `common/fits/regression.py` fits the model from their sums.
"""

from ..errors import BadReplyError, InputError
from ..settings import Experiment
from ..tables.schema import Schema
from .cox import CoxFamily
from .families import BinomialFamily, Family, GaussianFamily, MultinomialFamily, PoissonFamily

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (BinomialFamily, MultinomialFamily, GaussianFamily, PoissonFamily, CoxFamily)
}


def find_family(name: str, schema: Schema) -> Family:
    """Return the regression family, such as binomial or Poisson, that a server has named."""
    if name not in FAMILIES:
        raise BadReplyError("it does not have the requested family")
    return FAMILIES[name](schema)


def choose_family(experiment: Experiment, schema: Schema) -> Family:
    """Return the regression family, such as binomial or Poisson, that suits the target column.

    Raises InputError if `--family` names one that does not.
    """
    if schema.time:
        return CoxFamily(schema)
    chosen = experiment.fit.family
    classes = len(schema.classes)
    if chosen and classes not in ((2,) if chosen == "binomial" else (0,)):
        needed = "two classes" if chosen == "binomial" else "a number"
        found = f"has {classes} classes" if classes else "is a number"
        raise InputError(
            f"family {chosen} needs {needed} to predict, and {schema.target.name} {found}. Leave "
            "out --family, or name the values that count as yes with --positive."
        )
    if classes:
        return BinomialFamily(schema) if classes == 2 else MultinomialFamily(schema)
    return PoissonFamily(schema) if chosen == "poisson" else GaussianFamily(schema)
