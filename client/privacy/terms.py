"""A site's own terms, to which it holds a run on joining, and then each of its requests."""

from ...common.errors import FedloomError, InputError
from ...common.messages import (
    ColumnSumsRequest,
    EvaluateRequest,
    OutlineRequest,
    Request,
    StatisticRequest,
    TrainRequest,
)
from ...common.settings import MIN_MASKED_CLIENTS, NOISE_RANGE, PrivacySettings, PrivacyTerms


def check_run(terms: PrivacyTerms, privacy: PrivacySettings) -> None:
    if terms.requires("dp"):
        if privacy.dp not in ("local", "record"):
            has = "only the server's own" if privacy.dp == "central" else "none"
            raise _unmet("dp", f"the run has {has}. The server needs --dp record or --dp local")
        if privacy.dp_seeded:
            raise _unmet("dp", "the run's noise is seeded. The server must leave out --dp-seeded")
    if terms.requires("secure-aggregation") and not privacy.secure_aggregation:
        raise _unmet("secure-aggregation", "the run has none. The server needs that flag")
    if terms.in_force and not terms.requires("dp") and privacy.dp != "local":
        has = "none. Start the server with --dp local"
        if privacy.dp == "record":
            has = "record dp instead. To accept that, give --require dp with --dp-budget"
        raise InputError(
            "This client takes part only under local differential privacy, and the server's run "
            f"has {has}."
        )


def check_request(terms: PrivacyTerms, request: Request) -> None:
    work = request.work
    if terms.requires("dp"):
        if isinstance(
            work, EvaluateRequest | OutlineRequest | ColumnSumsRequest | StatisticRequest
        ):
            raise _unmet("dp", "the server has asked for figures without noise")
        if isinstance(work, TrainRequest) and not NOISE_RANGE[0] <= work.noise_multiplier:
            raise _unmet("dp", "the server has asked for an update without noise")
    if terms.requires("secure-aggregation"):
        if isinstance(work, EvaluateRequest):
            raise _unmet("secure-aggregation", "the server has asked for its scores unmasked")
        peers = len(request.masking.sealed) if request.masking else 0
        has_upload = isinstance(work, TrainRequest | ColumnSumsRequest | StatisticRequest)
        if has_upload and peers < MIN_MASKED_CLIENTS:
            raise _unmet("secure-aggregation", "the server has asked for an upload without masks")


def _unmet(term: str, why: str) -> FedloomError:
    return FedloomError(f"Leaving: this client requires {term}, and {why}.")
