"""Checking a run against the client's own privacy terms, such as `--require dp`.

A client checks the run's settings when it joins, and then every request, because a server could ask
for something other than it has announced. This module does not import PyTorch.
"""

from ...common.errors import FedloomError, InputError
from ...common.leave_reasons import LeaveReason
from ...common.messages import (
    ColumnSumsRequest,
    EvaluateRequest,
    OutlineRequest,
    Request,
    StatisticRequest,
    TrainRequest,
)
from ...common.settings import MIN_MASKED_CLIENTS, NOISE_RANGE, PrivacySettings, PrivacyTerms

# The requests whose answers are computed from the data and never get noise.
RequestWithoutNoise = EvaluateRequest | OutlineRequest | ColumnSumsRequest | StatisticRequest
RequestWithUpload = TrainRequest | ColumnSumsRequest | StatisticRequest


def check_run(terms: PrivacyTerms, settings: PrivacySettings) -> None:
    """Raise an error if the run offers less privacy than the client's user has required."""
    if terms.requires("dp"):
        if settings.dp not in ("local", "record"):
            found = "only the server's own" if settings.dp == "central" else "none"
            raise _unmet("dp", f"the run has {found}. The server needs --dp record or --dp local")
        if settings.dp_seeded:
            raise _unmet("dp", "the run's noise is seeded. The server must leave out --dp-seeded")
    if terms.requires("secure-aggregation") and not settings.secure_aggregation:
        raise _unmet("secure-aggregation", "the run has none. The server needs that flag")
    if terms.needs_ledger and not terms.requires("dp") and settings.dp != "local":
        found = "none. Start the server with --dp local"
        if settings.dp == "record":
            found = "record dp instead. To accept that, give --require dp with --dp-budget"
        raise InputError(
            "This client takes part only under local differential privacy, and the server's run "
            f"has {found}.",
            leave_reason=LeaveReason.UNMET_TERMS,
        )


def check_request(terms: PrivacyTerms, request: Request) -> None:
    """Raise an error if answering a request would give less privacy than the client requires."""
    work = request.work
    if terms.requires("dp"):
        if isinstance(work, RequestWithoutNoise):
            raise _unmet("dp", "the server has asked for statistics without noise")
        # The negated comparison also refuses NaN.
        if isinstance(work, TrainRequest) and not NOISE_RANGE[0] <= work.noise_multiplier:
            raise _unmet("dp", "the server has asked for an update without noise")
    if terms.requires("secure-aggregation"):
        if isinstance(work, EvaluateRequest):
            raise _unmet("secure-aggregation", "the server has asked for its scores unmasked")
        num_peers = len(request.masking.sealed) if request.masking else 0
        if isinstance(work, RequestWithUpload) and num_peers < MIN_MASKED_CLIENTS:
            raise _unmet("secure-aggregation", "the server has asked for an upload without masks")


def _unmet(term: str, reason: str) -> FedloomError:
    return FedloomError(
        f"Leaving: this client requires {term}, and {reason}.", leave_reason=LeaveReason.UNMET_TERMS
    )
