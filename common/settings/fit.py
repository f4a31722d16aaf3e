"""Settings of regressions and boosted trees, which are fitted from statistics summed over sites."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from ..traits import PartTraits, Trait
from .group import Section, SettingsGroup
from .methods import (
    AggregationSettings,
    AttackSettings,
    CompressionSettings,
    StrategySettings,
)

USE_SGD = "Leave it out, or train in rounds with --solver sgd."

# The settings that only training by SGD reads. Giving one of them chooses that solver.
SGD_SETTINGS = (
    *("local_epochs", "local_steps", "batch_size", "optimizer", "momentum", "weight_decay"),
    *("grad_clip", "shuffle", "precision", "init", "centralised"),
    *("fraction_after", "clients_per_round", "client_dropout", "select", "buffer", "speed_spread"),
    *("lr_schedule", "lr_horizon", "lr_decay", "lr_decay_every", "target_accuracy"),
    *StrategySettings.model_fields,
    *CompressionSettings.model_fields,
    *AggregationSettings.model_fields,
    *AttackSettings.model_fields,
)
# The settings that SGD and boosted trees read, and that a regression does not.
ROUND_SETTINGS = ("lr", "patience", "eval_every")
REGRESSION_SETTINGS = ("ridge", "family", "site_effect")


class FitSettings(SettingsGroup):
    """Settings that choose how a table's model is fitted."""

    section = Section.TABLES

    solver: Literal["exact", "sgd"] | None = None
    """How to fit a model of a table. `exact` adds up statistics from all sites, and gives the same
    model as fitting all rows in one place. `sgd` trains in federated rounds. The models `linear`
    and `trees` use `exact` by default. `linear` changes to `sgd` with `dp`, with a `fraction` below
    1, or with a setting that only `sgd` uses, such as `optimizer` or `strategy`."""
    family: Literal["binomial", "gaussian", "poisson"] | None = None
    """Distribution of the outcome in an exact regression. Use `poisson` for counts. By default it
    is binomial for two classes, multinomial for more, and gaussian for a number."""
    ridge: Annotated[float, Field(ge=0, le=1e9)] | None = None
    """L2 penalty of an exact regression. It applies to the coefficients of the standardized
    columns. By default there is none, unless the classes are separable or there are too few rows.
    The penalty is then chosen on the validation rows."""
    site_effect: bool = False
    """Give each site its own intercept in an exact regression. The server can then work out each
    site's column sums and counts, even those under five."""
    depth: Annotated[int, Field(ge=1, le=12)] = 6
    """Maximum depth of each gradient-boosted tree."""
    leave_site_out: bool = False
    """Evaluate each site with a model fitted on the other sites. This is done at the end of the
    run. The server then sees each site's statistics separately."""

    @property
    def is_exact(self) -> bool:
        """Return whether the model is fitted from statistics summed over sites, and not by SGD."""
        return self.solver == "exact"

    def parts(self) -> Iterator[PartTraits]:
        """Declare which fitting options reveal one site's statistics, and which SGD ignores."""
        for name in "site_effect", "leave_site_out":
            if getattr(self, name):
                yield PartTraits(name, traits={Trait.REVEALS_SITE_SUMS})
        if not self.is_exact:
            advice = "It needs --solver exact, and a table's model linear."
            reasons = dict.fromkeys(REGRESSION_SETTINGS, advice)
            reasons["leave_site_out"] = (
                "It repeats the fit for each site, and so needs a table with --solver exact."
            )
            yield PartTraits("solver sgd", ignores=reasons)
