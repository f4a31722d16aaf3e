"""A site's own terms, to which it holds a run on joining, and then each of its requests."""

from ...common.errors import FedloomError, InputError
from ...common.settings import FEWEST_MASKED, NOISE_RANGE, Protection
from ...proto import federation_pb2 as pb


def check_run(terms: Protection, privacy: pb.PrivacySettings) -> None:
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


def check_request(terms: Protection, request: pb.Request) -> None:
    work = request.WhichOneof("work")
    if terms.requires("dp"):
        if work in ("evaluate", "outline", "sums"):
            raise _unmet("dp", "the server has asked for figures without noise")
        if work == "train" and not NOISE_RANGE[0] <= request.train.noise_multiplier:
            raise _unmet("dp", "the server has asked for an update without noise")
    if terms.requires("secure-aggregation"):
        if work == "evaluate":
            raise _unmet("secure-aggregation", "the server has asked for its scores unmasked")
        if work in ("train", "sums") and len(getattr(request, work).masking.sealed) < FEWEST_MASKED:
            raise _unmet("secure-aggregation", "the server has asked for an upload without masks")


def _unmet(term: str, why: str) -> FedloomError:
    return FedloomError(f"Leaving: this client requires {term}, and {why}.")
