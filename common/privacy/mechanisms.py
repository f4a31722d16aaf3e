"""The privacy mechanisms: none, central, local and record-level DP, and secure aggregation.

A class says everything that defines its mechanism: what it cannot be combined with, what a client
may send, what the server may show and store, what it promises, and what its releases are. Other
code asks `privacy_of(experiment)` for one of these facts, and never which mechanism is on.

The server and the clients each enforce their half of a mechanism, in `server/privacy` and
`client/privacy`. This module does not import PyTorch, since the checks of the settings use it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from ..errors import InputError
from ..settings import (
    MAX_MASKED_CLIENTS,
    MIN_MASKED_CLIENTS,
    PRIVATE,
    Experiment,
    PrivacySettings,
)
from ..text import sanitize
from ..traits import PartTraits, Trait
from .accountant import (
    DPSGDSteps,
    NoisySums,
    NoisyUploads,
    Releases,
    import_dp_library,
    upload_cost,
)

if TYPE_CHECKING:
    from torch import nn

# Where the server would show a field: as a column of the metrics, as the kind or a field of an
# event, in the status of a live run, or in the checkpoint.
Output = Literal["metrics", "event_kind", "event", "status", "checkpoint"]


class Privacy:
    """The base class of the privacy mechanisms. Its defaults restrict and promise nothing."""

    # What the mechanism can be combined with. `traits.py` explains these.
    name = ""
    traits: Collection[Trait] = ()
    forbids: Mapping[Trait, str] = {}

    # What the mechanism does
    adds_noise = False  # It gives differential privacy, and so has an epsilon.
    protects_records = False  # Its epsilon is for single records, and not for whole sites.
    masks_uploads = False

    # What a client may do besides uploading its update.
    # It may send its number of samples. Otherwise its update has the weight 1, and it does not even
    # report its progress, which would reveal its number of batches.
    sends_size = True
    sends_sums = True  # It may add its loss and other values without noise to the server's sums.
    sends_metrics = True  # It may send its own loss, scores and class counts in the clear.
    keeps_state = True  # It may keep state between rounds, which records that it took part.
    # It may derive its seeds from its data, so that they do not depend on the order of joining.
    seeds_from_data = True

    # The sentences of the privacy statement
    guarantee = ""  # What is protected, and from whom.
    unit = "record"  # What record DP samples and clips.
    hidden_change = ""  # The change to the data whose effect epsilon bounds.
    update_protection = ""  # What a client does to its update, which hides it from the server.
    trusted_parties: Sequence[str] = ()
    limitations: Sequence[str] = ()

    def __init__(self, settings: PrivacySettings) -> None:
        self.settings = settings

    @property
    def mechanisms(self) -> Sequence["Privacy"]:
        """The single mechanisms that are in force, with differential privacy first."""
        return (self,)

    def parts(self) -> list[PartTraits]:
        """Declare which other options of a run each privacy mechanism cannot be combined with."""
        return [PartTraits(each.name, each.traits, each.forbids) for each in self.mechanisms]

    def may_show(self, field: str, output: Output = "metrics") -> bool:
        """Return whether privacy lets the server show or store a value, such as a loss."""
        return True

    def check_model(self, model: "nn.Module") -> None:
        """Raise an InputError if the mechanism cannot protect the training of this model."""

    def describe(self, noise_multiplier: float) -> str:
        """Return the sentence that announces this privacy mechanism when a run starts."""
        raise NotImplementedError


class NoPrivacy(Privacy):
    """No privacy mechanism. Raw records stay at the sites, but there is no formal guarantee."""

    @property
    def mechanisms(self) -> Sequence[Privacy]:
        """The privacy mechanisms that are in force, of which there are none."""
        return ()


class DifferentialPrivacy(Privacy):
    """What the three kinds of differential privacy (DP) share: no value is sent without noise."""

    forbids: Mapping[Trait, str] = {
        Trait.UPLOADS_EXTRAS: "dp covers only the update, not the extras. Choose another strategy.",
        Trait.UPLOADS_BUFFERS: (
            "dp cannot protect the buffers, as noise would ruin statistics such as BatchNorm's. "
            "Use --norm-layer group or another model. In your own model, use nn.GroupNorm, and "
            "register a constant with persistent=False."
        ),
        Trait.UPLOADS_SCORES: "dp does not cover scores. Give the server --test-data instead.",
        Trait.UPLOADS_SUMS: (
            "dp does not cover them, nor a choice that is made by them. Leave it out, and give "
            "the server public data as --test-data."
        ),
        Trait.UPLOADS_STATISTICS: (
            "dp covers only the updates of --solver sgd. Leave out describe, or leave out dp."
        ),
        Trait.OVERLAPS_ROUNDS: "the privacy budget is counted in whole rounds. Leave one out.",
        Trait.NEEDS_CLIENT_LOSSES: "clients withhold their losses. Leave one out.",
    }
    adds_noise = True
    sends_sums = False
    sends_metrics = False


class CentralDP(DifferentialPrivacy):
    """Central DP: the server clips the updates and adds noise to their sum.

    The guarantee covers the global models, and so whatever is computed from them. It does not cover
    who took part, nor losses, counts and traffic, nor durations, which reveal how many took part.
    """

    name = "dp central"
    forbids: Mapping[Trait, str] = {
        **DifferentialPrivacy.forbids,
        Trait.MASKS_UPDATES: "the server must clip each update, and masks hide it. Use --dp local.",
        Trait.KEEPS_CLIENT_STATE: (
            "such state would record who took part, and central dp must not. Use --dp local, or "
            "leave one out."
        ),
        Trait.RECORDS_CLIENT_TIMES: "the clock would tell who took part. Leave out speed_spread.",
        Trait.NEEDS_SINGLE_UPDATES: "the server keeps only a sum. Leave one out.",
        Trait.CHOOSES_CLIENTS: "central dp needs its own random draw of clients. Leave one out.",
        Trait.RECORDS_ROUND_METRICS: "central dp hides all training metrics. Leave one out.",
    }
    sends_size = False
    keeps_state = False

    guarantee = (
        "Central differential privacy protects all of one site's data from anyone who sees the "
        "models."
    )
    hidden_change = "Adding or removing one site"
    trusted_parties = ("The server, to sample the sites in secret and to add the noise.",)
    limitations = (
        "Anyone who watches the network learns which sites took part, which cancels the privacy "
        "that sampling adds.",
    )

    # Only what is listed is shown, so a field that is added later stays hidden until it is listed.
    SHOWN_METRICS = (
        *("round", "model_sha256", "largest_weight", "epsilon", "noise_multiplier", "dp_clip"),
        *("lr", "local_epochs", "fraction", "alpha", "seed", "partition_hash"),
    )
    SHOWN: Mapping[Output, Collection[str]] = {
        "metrics": SHOWN_METRICS,
        "event_kind": (
            *("start", "engine", "resume", "waiting", "round", "budget", "stop", "finish"),
            "interrupt",
            *("hint", "warning", "error", "bug", "dashboard", "comparing", "comparison"),
            "revision",
        ),
        "event": (
            *SHOWN_METRICS,
            *("rounds", "finished", "on", "symptom", "about", "files", "error", "place", "url"),
            "signal",
            *("warnings", "requested"),
        ),
        "status": (
            *("run", "round", "rounds", "shards", "finished"),
            *("waiting_for", "test_accuracy", "accuracy_source", "epsilon"),
        ),
        "checkpoint": (),  # None of its fields about clients: `counts`, `leases` and `counted`.
    }

    def may_show(self, field: str, output: Output = "metrics") -> bool:
        """Return whether central DP lets the server show a field.

        It must be on the allow-list, or be a score on the server's test set.
        """
        is_test_score = output in ("metrics", "event") and field.startswith("test_")
        return is_test_score or field in self.SHOWN[output]

    def describe(self, noise_multiplier: float) -> str:
        """Describe central DP in a sentence, with the clipping norm and the noise multiplier."""
        clip = f"clip {self.settings.dp_clip:g}"
        if self.settings.dp_clip_quantile:
            clip += " (the first rounds search for a better one, and may leave the model as it is)"
        return f"Central differential privacy: {clip}, noise multiplier {noise_multiplier:.4g}."

    @staticmethod
    def releases(rounds_by_rate: Mapping[float, int], noise_multiplier: float) -> Releases:
        """Return the noisy results that spend privacy budget under central DP.

        There is one global model for each round, at that round's sampling rate.
        """
        return tuple(
            NoisySums(rate, noise_multiplier, rounds) for rate, rounds in rounds_by_rate.items()
        )


class LocalDP(DifferentialPrivacy):
    """Local DP: each client clips its whole update and adds noise before it uploads it."""

    name = "dp local"
    sends_size = False

    guarantee = (
        "Local differential privacy protects all of one site's data from everyone, including the "
        "server."
    )
    hidden_change = "Any change to one site's data"
    update_protection = "clipped and noised as a whole"

    def describe(self, noise_multiplier: float) -> str:
        """Describe local DP in a sentence, with the clipping norm and the noise multiplier."""
        return (
            f"Local differential privacy: clip {self.settings.dp_clip:g}, noise multiplier "
            f"{noise_multiplier:.4g}."
        )

    @staticmethod
    def releases(uploads: int, noise_multiplier: float) -> Releases:
        """Return the noisy results that spend a client's privacy budget under local DP.

        Every upload counts, whether or not the server accepts it.
        """
        return NoisyUploads(uploads * upload_cost(noise_multiplier))


WHOLE_SITE_LIMITATIONS = (
    "Facts about a site's records as a whole, such as how common a disease is there, are not "
    "hidden.",
    "Values that a site's own code computes from several records, such as a column's mean, are "
    "not protected.",
)


class RecordDP(DifferentialPrivacy):
    """Record-level DP: each client trains with DP-SGD, which adds noise in every step."""

    name = "dp record"
    traits = (Trait.CHANGES_TRAINING_STEP,)
    forbids: Mapping[Trait, str] = {
        **DifferentialPrivacy.forbids,
        Trait.USES_CLASS_FREQUENCIES: "record dp does not cover them. Leave out adjust_logits.",
        Trait.KEEPS_BATCH_STATISTICS: (
            "they carry one record into the gradients of others. Use --norm-layer group, or "
            "nn.GroupNorm in your own model."
        ),
        Trait.SETS_BATCH_SIZES: "record dp draws its own batches. Leave out even_batches.",
        Trait.REDUCED_PRECISION: "record dp needs exact norms. Leave out precision.",
    }
    protects_records = True
    seeds_from_data = False

    guarantee = (
        "Record-level differential privacy protects each single record, such as a row or an image, "
        "from everyone, including the server."
    )
    hidden_change = "Adding or removing one record"
    update_protection = "computed from clipped gradients with noise in each step"
    limitations: Sequence[str] = (
        "Each site's number of records is taken as public.",
        "A person with several records is protected less than epsilon says.",
        *WHOLE_SITE_LIMITATIONS,
    )

    def check_model(self, model: "nn.Module") -> None:
        """Raise an InputError if one record's gradient cannot be clipped separately.

        This finds only what the model's structure shows. `DPSGDTrainer` also watches the model
        while it trains.
        """
        from torch.nn.modules.batchnorm import _BatchNorm

        import_dp_library("opacus")  # The import is slow, and in round 1 would look like a stall.
        for name, layer in model.named_modules():
            if isinstance(layer, _BatchNorm) and not layer.track_running_stats:
                raise InputError(
                    f"Record dp cannot cover the layer {name}: BatchNorm mixes a batch's records. "
                    "Put nn.GroupNorm in its place."
                )
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.is_complex():
                raise InputError(
                    f"Record dp cannot cover {name}, which is complex. Store it as two real "
                    "tensors."
                )

    def describe(self, noise_multiplier: float) -> str:
        """Describe record DP in a sentence with the clipping norm. The noise differs by site."""
        return (
            f"Record differential privacy: clip {self.settings.dp_clip:g}, noise for each site by "
            f"its number of {self.unit}s, which is taken as public."
        )

    @staticmethod
    def releases(steps: DPSGDSteps, rounds: int, noise_multiplier: float) -> tuple[NoisySums, ...]:
        """Return the noisy results that spend a site's privacy budget under record DP.

        Every DP-SGD step counts, in every round that the site was asked to train.
        """
        if not rounds:
            return ()
        return (NoisySums(steps.sampling_rate, noise_multiplier, steps.num_steps * rounds),)


class GroupDP(RecordDP):
    """Record-level DP that protects all rows with one value in the `group` column as one record."""

    unit = "group"
    hidden_change = "Adding or removing one group, with all its rows,"
    update_protection = "computed from each group's clipped gradient with noise in each step"
    limitations = (
        "Each site's number of groups is taken as public.",
        "A group that has rows at several sites is protected less than epsilon says.",
        "Adding, removing or changing some of a group's rows counts as replacing that group.",
        *WHOLE_SITE_LIMITATIONS,
    )

    def __init__(self, settings: PrivacySettings, column: str) -> None:
        super().__init__(settings)
        self.guarantee = (
            "Record-level differential privacy protects each group, which is all of a site's rows "
            f"with the same {sanitize(column, 200)}, from everyone, including the server."
        )


class SecureAggregation(Privacy):
    """Secure aggregation: clients mask their uploads, so that the server learns only the sum."""

    name = "secure_aggregation"
    traits = (Trait.MASKS_UPDATES,)
    forbids: Mapping[Trait, str] = {
        Trait.NEEDS_SINGLE_UPDATES: "the server sees only a sum. Leave one out.",
        Trait.NEEDS_CLIENT_LOSSES: "clients withhold their losses. Leave one out.",
        Trait.REVEALS_SITE_SUMS: "the server may see only the total. Leave one out.",
        Trait.CHOOSES_CLIENTS: "secure aggregation needs its own draw of clients. Leave one out.",
        Trait.OVERLAPS_ROUNDS: (
            "masks cancel only among clients that begin a round together. Leave one out."
        ),
        Trait.COMPRESSES_UPDATES: "a masked update is random, and cannot be shrunk. Leave one out.",
        Trait.UPLOADS_SCORES: "masks do not cover scores. Give the server --test-data instead.",
    }
    masks_uploads = True
    sends_metrics = False

    guarantee = (
        "Secure aggregation hides each site's update from the server, which learns only the sum of "
        "the updates."
    )
    update_protection = "masked"
    trusted_parties = (
        "For secure aggregation: the server, to follow the protocol, and a majority of the sites, "
        "not to collude with the server.",
    )
    limitations = (
        "Masks do not hide the sum, and a sum of few updates may reveal much about each of them.",
    )

    def describe(self, noise_multiplier: float) -> str:
        """Return a sentence that says that secure aggregation is on."""
        return "Secure aggregation is on."


class CombinedPrivacy(Privacy):
    """Several privacy mechanisms at once, such as record-level DP with secure aggregation.

    It allows only what each of them allows.
    """

    def __init__(self, settings: PrivacySettings, mechanisms: Sequence[Privacy]) -> None:
        super().__init__(settings)
        self._mechanisms = mechanisms
        self.forbids = {trait: why for each in mechanisms for trait, why in each.forbids.items()}
        self.adds_noise = any(each.adds_noise for each in mechanisms)
        self.protects_records = any(each.protects_records for each in mechanisms)
        self.unit = mechanisms[0].unit
        self.masks_uploads = any(each.masks_uploads for each in mechanisms)
        self.sends_size = all(each.sends_size for each in mechanisms)
        self.sends_sums = all(each.sends_sums for each in mechanisms)
        self.sends_metrics = all(each.sends_metrics for each in mechanisms)
        self.keeps_state = all(each.keeps_state for each in mechanisms)
        self.seeds_from_data = all(each.seeds_from_data for each in mechanisms)

    @property
    def mechanisms(self) -> Sequence[Privacy]:
        """The individual privacy mechanisms that this combination consists of."""
        return self._mechanisms

    def may_show(self, field: str, output: Output = "metrics") -> bool:
        """Return whether every mechanism lets the server show this field."""
        return all(each.may_show(field, output) for each in self._mechanisms)

    def check_model(self, model: "nn.Module") -> None:
        """Raise an InputError if any of the mechanisms cannot protect this model."""
        for mechanism in self._mechanisms:
            mechanism.check_model(model)


DP_CLASSES = {"central": CentralDP, "local": LocalDP, "record": RecordDP}


def hides_site_sums(experiment: Experiment) -> bool:
    """Return whether secure aggregation can hide all of a site's sums for a regression or trees.

    These models are fitted from sums that each site computes over its rows. Secure aggregation
    shows the server only the total over all sites. It cannot be used with too few or too many
    sites. With `site_effect` or `leave_site_out`, even the totals reveal sums of single sites.
    """
    fit = experiment.fit
    can_mask = hides_site_summaries(experiment)
    return fit.is_exact and can_mask and not (fit.site_effect or fit.leave_site_out)


def hides_site_classes(experiment: Experiment) -> bool:
    """Return whether all sites must keep their number of rows in each class from the server.

    This is so in runs where the server learns each class's total over all sites. If only one site
    withheld its counts, the server could find them by subtracting the other sites' counts.
    """
    return experiment.table.describe or hides_site_sums(experiment)


def hides_site_summaries(experiment: Experiment) -> bool:
    """Return whether secure aggregation can hide each site's summary statistics.

    Those are its contributions to `--describe` and to the survival curve.

    That depends only on the number of sites, and not on how the model is fitted.
    """
    return MIN_MASKED_CLIENTS <= experiment.data.clients <= MAX_MASKED_CLIENTS


def masks_summaries(experiment: Experiment) -> bool:
    """Return whether real sites send their summary statistics under secure aggregation.

    Those are their contributions to `--describe` and to the survival curve.
    """
    has_summaries = experiment.table.describe or bool(experiment.table.time)
    return has_summaries and hides_site_summaries(experiment) and experiment.data.dataset == PRIVATE


def masks_fit(experiment: Experiment) -> bool:
    """Return whether a regression or boosted trees use secure aggregation automatically.

    They use it whenever it is possible and the data stays at the sites, even without the setting
    `secure_aggregation`, since it changes no result. If the server has all the data anyway, secure
    aggregation would hide nothing. Nor would it with `leave_site_out`, whose totals differ by one
    site.

    With `site_effect`, the total shows each site's sum of each term. The masks still hide the
    site's products of two terms, from which the only row with a missing value could be read.
    """
    fit = experiment.fit
    can_mask = hides_site_summaries(experiment) and experiment.data.dataset == PRIVATE
    return fit.is_exact and can_mask and not fit.leave_site_out


def has_diagnostics(experiment: Experiment) -> bool:
    """Return whether a run ends by measuring the model's calibration and feature importance."""
    has_columns = experiment.is_table and not experiment.table.text
    has_rows_to_score = experiment.data.sets_rows_aside or bool(experiment.files.test_data)
    is_new = experiment.data.defaults_version > 1
    return has_columns and has_rows_to_score and is_new and privacy_of(experiment).sends_sums


def privacy_of(experiment: Experiment) -> Privacy:
    """Return the privacy mechanism, or the combination of them, that a run's settings ask for."""
    settings = experiment.privacy
    mechanisms: list[Privacy] = []
    if settings.dp == "record" and experiment.table.group_column:
        mechanisms.append(GroupDP(settings, experiment.table.group_column))
    elif settings.dp != "none":
        mechanisms.append(DP_CLASSES[settings.dp](settings))
    if settings.secure_aggregation:
        mechanisms.append(SecureAggregation(settings))
    if len(mechanisms) > 1:
        return CombinedPrivacy(settings, mechanisms)
    return mechanisms[0] if mechanisms else NoPrivacy(settings)
