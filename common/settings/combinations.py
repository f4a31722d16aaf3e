"""The one table of settings that are valid alone and not together."""

from collections.abc import Container, Mapping
from typing import Any

from ..errors import InputError
from .aggregation import ROBUST, fewest_updates
from .attack import COLLUDING, SCALES
from .commands import GROUPS
from .data import DATASET_NAMES, PRIVATE
from .experiment import implied, is_personal
from .model import (
    MODEL_NAMES,
    PRETRAINED,
    WITH_CONSTANT_BUFFERS,
    default_norm,
    is_provided,
    is_torchvision,
)
from .privacy import FEWEST_MASKED, MOST_MASKED
from .schedule import Schedule
from .strategy import is_own_class
from .table import TABLE_MODELS, names_in

UPLOAD_MORE = ("scaffold", "fednova", "feddyn")  # than the update, for a mean over a whole round
OF_IMAGES = ("recipe", "flip", "shift", "even_batches", "adjust_logits")  # that fedloom reads
# Settings that count only while another has one of these values.
NEEDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "mu": ("strategy", ("fedprox", "feddyn", "moon", "ditto")),
    "server_lr": ("strategy", ("fedavgm", "fedadam", "fedyogi", "scaffold")),
    "server_momentum": ("strategy", ("fedavgm", "fedadam", "fedyogi")),
    "server_beta2": ("strategy", ("fedadam", "fedyogi")),
    "server_tau": ("strategy", ("fedadam", "fedyogi")),
    "slices_per_client": ("partition", ("sorted",)),
    "momentum": ("optimizer", ("sgd",)),
    **dict.fromkeys(("lora_rank", "lora_freeze_a"), ("tune", ("lora",))),
    **dict.fromkeys(("tolerate", "mixing"), ("aggregator", ROBUST)),
    "attackers": ("attack", (*SCALES, "label-flip")),
    "attack_scale": ("attack", (*SCALES,)),
    **dict.fromkeys(("lr_decay", "lr_decay_every"), ("lr_schedule", ("step",))),
    "lr_horizon": ("lr_schedule", ("cosine",)),
    "topk_ratio": ("compress", ("topk",)),
    **dict.fromkeys(
        ("dp_clip", "dp_noise_multiplier", "dp_epsilon", "dp_delta", "dp_seeded"),
        ("dp", ("central", "local", "record")),
    ),
    "dp_clip_quantile": ("dp", ("central",)),
}


def has_effect(name: str, settings: Mapping[str, Any]) -> bool:
    if name not in NEEDS:
        return True
    other, values = NEEDS[name]
    # A user's own class may read any of a strategy's settings.
    return settings.get(other) in values or (other == "strategy" and is_own_class(settings[other]))


def refuse_combinations(given: Mapping[str, Any], in_use: Container[str]) -> None:
    defaults = {name: info.default for g in GROUPS for name, info in g.model_fields.items()}
    s = defaults | implied(given) | dict(given)
    built_in = s["dataset"] in DATASET_NAMES
    norm = s["norm_layer"] or default_norm(s["model"])
    table = [
        *(
            (
                s[name] != defaults[name] and not has_effect(name, s),
                f"{name} has no effect with {other} {{{other}}}. Use {' or '.join(values)}.",
            )
            for name, (other, values) in NEEDS.items()
        ),
        *_of_privacy(s, defaults, norm),
        *(_of_methods(s, is_real="host" in in_use) if "rounds" in in_use else ()),
        *(_of_training(s) if "rounds" in in_use else ()),
        *(_of_pretrained(s) if "tune" in in_use else ()),
        *(_of_tables(s, defaults) if "target" in in_use else ()),
        (
            s["optimizer"] != "sgd" and s["strategy"] in ("scaffold", "fednova"),
            "{strategy}'s formulas hold only for SGD, and optimizer is {optimizer}. Set it to sgd.",
        ),
        (
            s["optimizer"] != "sgd" and s["centralised"],
            "A baseline trains only with sgd, and optimizer is {optimizer}. Try --clients 1.",
        ),
        (
            s["compare_alone"] and s["centralised"],
            "compare_alone is for sites, and a baseline has none. Leave it out.",
        ),
        (
            s["compare_alone"] and not s["holdout"],
            "compare_alone scores both models on each site's holdout, and holdout is 0. Try 0.2.",
        ),
        (
            s["activation"] != defaults["activation"] and s["model"] not in MODEL_NAMES,
            "activation changes only the built-in models, and model is {model}. Leave it out.",
        ),
        (
            s["norm_layer"] and not is_provided(s["model"]),
            "norm_layer changes only the built-in models and torchvision's, and model is {model}. "
            "Leave it out.",
        ),
        *(
            (
                is_set and is_torchvision(s["model"]) and default_norm(s["model"]) == "none",
                f"{name} has no effect with {{model}}, which has no BatchNorm. Leave it out.",
            )
            for name, is_set in (
                ("norm_layer", norm != "none"),
                ("recalibration_samples", s["recalibration_samples"]),
            )
        ),
        *(
            (
                s[name] != defaults[name] and built_in,
                f"{name} is for your own images, and dataset is {{dataset}}. Leave it out.",
            )
            for name in ("image_size", "grey", "classes")
        ),
        (
            s["share_data"] and not built_in,
            "share_data sends only a built-in, public data set, and dataset is {dataset}.",
        ),
        (
            s["dataset"] == PRIVATE and s["recalibration_samples"],
            "recalibration_samples needs training images on the server, and the data is private.",
        ),
        (
            s["holdout"] and s["centralised"],
            "holdout is for clients to score the model on, and a baseline has none. Leave it out.",
        ),
        (
            s["model"] in ("mlp", "linear") and norm != "none",
            "norm_layer is {norm_layer}, but {model} has no convolutions. Choose another model.",
        ),
        (
            s["recalibration_samples"]
            and norm != "batch"
            and "norm_layer" in in_use
            and is_provided(s["model"]),
            "recalibration_samples is for BatchNorm's statistics. Set norm_layer to batch.",
        ),
        (
            s["recalibration_samples"] == 1,
            "recalibration_samples is 1, and one image has no variance. Try 1000.",
        ),
        (
            s["clients_per_round"]
            and not s["min_clients"] <= s["clients_per_round"] <= s["clients"],
            "clients_per_round is {clients_per_round}, but must lie between min_clients "
            "({min_clients}) and clients ({clients}).",
        ),
        (
            s["clients_per_round"] and s["fraction_after"],
            "clients_per_round would override fraction_after. Leave one out.",
        ),
        (
            s["ray_address"] is not None and ":" not in s["ray_address"],
            "ray_address is {ray_address!r}. Give the HOST:PORT of a running cluster: fedloom "
            "never starts one.",
        ),
        (
            s["min_clients"] > s["clients"],
            "min_clients is {min_clients}, but there are only {clients} clients. Lower it.",
        ),
        (
            s["invite"] and s["invite_file"],
            "Both a server and invite_file ({invite_file}) are given. Leave one out.",
        ),
        (
            s["insecure"] and s["new_invite"],
            "new_invite has no effect with insecure, which uses no invite. Leave one out.",
        ),
        (
            s["named_only"] and s["insecure"],
            "named_only admits by invite, and insecure admits anyone. Leave one out.",
        ),
        (
            s["named_only"] and (s["invite_file"] or "start_method" in in_use),
            "named_only turns off the shared invite, which invite_file, Compose and run hand to "
            "their clients. Use `fedloom server` without invite_file.",
        ),
    ]
    for applies, reason in table:
        if applies:
            raise InputError(reason.format_map(s))


def _of_training(s: Mapping[str, Any]) -> list[tuple[Any, str]]:
    by_record = s["dp"] == "record"
    return [
        *(
            (s[name] and s["pretrained"], f"{name} is not for a pretrained model. Leave it out.")
            for name in ("recipe", "even_batches", "adjust_logits")
        ),
        (
            s["augment"] and (s["flip"] or s["shift"]),
            "augment flips and shifts already. Give it, or flip and shift.",
        ),
        (
            s["lr_horizon"] and s["rounds"] > s["lr_horizon"],
            "The cosine schedule ends with round {lr_horizon}, so a run cannot be extended to "
            "{rounds}. For a new and longer run, raise lr_horizon too.",
        ),
        (
            by_record and s["adjust_logits"],
            "adjust_logits uses a site's class frequencies, which record dp does not cover. Leave "
            "it out.",
        ),
        (
            by_record and (s["even_batches"] or s["precision"] != "fp32"),
            "Record dp draws its own batches, and needs exact norms. Leave out even_batches and "
            "precision.",
        ),
    ]


def _of_methods(s: Mapping[str, Any], is_real: bool) -> list[tuple[Any, str]]:
    robust, dp, masked = s["aggregator"] in ROBUST, s["dp"] != "none", s["secure_aggregation"]
    central, attacked, by_loss = s["dp"] == "central", s["attack"] != "none", s["select"] == "loss"
    fewest, personal = fewest_updates(s["aggregator"], s["tolerate"] or 1), is_personal(s)
    timed = s["speed_spread"] is not None
    return [
        (
            s["centralised"]
            and (robust or attacked or by_loss or timed or s["buffer"] or s["personal"]),
            "A baseline has no clients for aggregator, attack, select, buffer, speed_spread or "
            "personal to work on.",
        ),
        (
            robust and min(s["min_clients"], s["clients"], s["buffer"] or fewest) < fewest,
            f"To withstand {s['tolerate'] or 1} hostile, {{aggregator}} needs {fewest} updates in "
            "a round. Raise clients, min_clients and any buffer to that, or lower tolerate.",
        ),
        (
            robust and s["strategy"] in UPLOAD_MORE,
            "{strategy}'s formulas hold only for the mean, and aggregator is {aggregator}. Choose "
            "another strategy.",
        ),
        (
            attacked and s["attackers"] >= s["clients"],
            "attackers is {attackers}, which leaves no honest one of {clients} clients. Lower it.",
        ),
        (
            s["attack"] in COLLUDING and is_real,
            "{attack} needs the honest clients' updates, which no real client sees. Use simulate.",
        ),
        (
            s["attack"] in COLLUDING and (central or masked),
            "{attack} needs the honest clients' updates, and central dp and secure_aggregation "
            "keep only a sum. Choose another attack.",
        ),
        (
            s["personal"] and s["strategy"] == "ditto",
            "Under ditto, each client's whole model is personal already. Leave out personal.",
        ),
        (
            personal and not (s["compare_alone"] or s["centralised"]),
            "Personal models are always shown beside training alone. Leave compare_alone on.",
        ),
        (
            personal and not (s["holdout"] or s["centralised"]),
            "A personal model is scored on its client's holdout, and holdout is 0. Try 0.2.",
        ),
        (
            central and (personal or s["strategy"] == "moon"),
            "A model that a client keeps would record who took part, and central dp must not. Use "
            "--dp local.",
        ),
        (
            s["personal"] and s["recalibration_samples"],
            "With personal, the server has no whole model to recalibrate. Leave one out.",
        ),
        (
            s["buffer"] and not s["min_clients"] <= s["buffer"] <= s["clients"],
            "buffer is {buffer}, but must lie between min_clients ({min_clients}) and clients "
            "({clients}).",
        ),
        (
            s["buffer"] and masked,
            "Masks cancel only among clients that begin a round together, and with buffer they do "
            "not. Leave one out.",
        ),
        (
            s["buffer"] and dp,
            "dp's account is kept by whole rounds, and with buffer they overlap. Leave one out.",
        ),
        (
            s["buffer"] and s["strategy"] in UPLOAD_MORE,
            "{strategy}'s formulas need all of a round's updates to be of one model, and with "
            "buffer they are not. Choose another strategy.",
        ),
        (
            s["buffer"] and (by_loss or s["client_dropout"]),
            "select and client_dropout work on a round's sample, and with buffer there is none. "
            "Leave one out.",
        ),
        (
            timed and is_real,
            "speed_spread is for a simulation, and real clients have their own. Leave it out.",
        ),
        (
            timed and central,
            "The clock would tell who took part, and central dp must not. Leave out speed_spread.",
        ),
        (
            by_loss and (dp or masked),
            "select loss needs each client's loss, which dp and secure_aggregation withhold.",
        ),
    ]


def _of_pretrained(s: Mapping[str, Any]) -> list[tuple[Any, str]]:
    if not s["pretrained"]:
        unnamed = s["tune"] or s["model"] == PRETRAINED
        return [(unnamed, "tune is for a pretrained model. Name one with --pretrained.")]
    return [
        (s["model"] != PRETRAINED, "Both model ({model}) and pretrained are given. Leave one out."),
        (s["task"], "A task builds its own model. Load the pretrained one in its model()."),
        (
            s["share_data"],
            "share_data does not go with pretrained. Let each client download the data.",
        ),
        (
            s["normalize"] and not (s["target"] or s["schema"]),
            "A pretrained model has its own normalisation. Leave out normalize.",
        ),
        (
            s["recalibration_samples"],
            "A pretrained model keeps its BatchNorm statistics. Leave out recalibration_samples.",
        ),
    ]


def _of_tables(s: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[tuple[Any, str]]:
    if not (s["target"] or s["schema"]):
        return [
            (s[name], f"{name} is for a table. Name the column to predict with --target.")
            for name in ("text", "site_column", "ignore", "categorical", "columns")
        ]
    of_images = "image_size grey augment normalize activation recalibration_samples share_data"
    return [
        *(
            (s[name] != defaults[name], f"{name} is for images, and not for a table. Leave it out.")
            for name in (*OF_IMAGES, *of_images.split())
        ),
        (s["task"], "target and schema are for fedloom's own tables, and a task reads its own."),
        (s["dataset"] in DATASET_NAMES, "target is for a table, and {dataset} has images."),
        (
            s["model"] not in TABLE_MODELS and not s["pretrained"],
            "model is {model}, and a table takes linear or mlp.",
        ),
        (
            s["text"] and not s["pretrained"],
            "text needs a model that knows the language. Add --pretrained "
            "sentence-transformers/all-MiniLM-L6-v2.",
        ),
        (
            s["pretrained"] and not (s["text"] or s["schema"]),
            "A pretrained model reads one column of a table. Name it with --text.",
        ),
        (
            s["text"] and (s["ignore"] or s["categorical"]),
            "With text, no other column is used. Leave out ignore and categorical.",
        ),
        (
            s["site_column"] and s["dataset"] == PRIVATE,
            "site_column splits one file. Name it with --dataset.",
        ),
        (
            s["dp"] != "none"
            and not (s["schema"] or s["test_data"] or (s["text"] and s["classes"])),
            "Under dp, sites tell nothing of their columns. Give --schema, or a table of public "
            "rows as --test-data.",
        ),
        (
            s["init"] and not (s["schema"] or (s["text"] and s["classes"])),
            "A table's weights fit only their own schema. Give init's schema.toml as --schema.",
        ),
    ]


def _of_privacy(
    s: Mapping[str, Any], defaults: Mapping[str, Any], norm: str
) -> list[tuple[Any, str]]:
    dp, masked, packed = s["dp"] != "none", s["secure_aggregation"], s["compress"] != "none"
    fractions = [s["fraction"], *(fraction for _, fraction in Schedule.pick(s).fraction_changes)]
    sampled = max(s["min_clients"], s["clients_per_round"] or int(max(fractions) * s["clients"]))
    keeps_scores = s["dataset"] == PRIVATE or s["compare_alone"] or s["target"] or s["schema"]
    return [
        (
            dp and bool(s["dp_noise_multiplier"]) == bool(s["dp_epsilon"]),
            "dp needs either dp_epsilon or dp_noise_multiplier: each decides the other.",
        ),
        (
            s["dp_budget_delta"] != defaults["dp_budget_delta"] and not s["dp_budget"],
            "dp_budget_delta has no effect without dp_budget.",
        ),
        (
            "dp" in names_in(s["require"]) and not s["dp_budget"],
            "require dp needs dp_budget, or a server could ask for next to no noise. Add the "
            "epsilon that this client may spend over all runs, as in --dp-budget 8.",
        ),
        (
            s["centralised"] and (dp or masked or packed),
            "A baseline has no uploads for dp, secure_aggregation or compress to work on.",
        ),
        (
            dp and s["strategy"] in UPLOAD_MORE,
            "dp covers only the update, and {strategy} uploads more. Choose another strategy.",
        ),
        (
            dp and is_torchvision(s["model"], WITH_CONSTANT_BUFFERS),
            "dp cannot protect buffers, and {model} keeps its position tables in some. Choose "
            "another model.",
        ),
        (
            dp and norm == "batch",
            "dp cannot protect BatchNorm's statistics: noise would ruin them. Use --norm-layer "
            "group.",
        ),
        (
            s["holdout"] and (dp or masked) and not keeps_scores,
            "holdout sends each client's scores in the clear, which dp and secure_aggregation do "
            "not cover. Give the server --test-data instead.",
        ),
        (
            s["dp"] == "central" and masked,
            "Central dp needs the server to clip each update, and secure_aggregation hides them. "
            "Use --dp local with it.",
        ),
        (
            s["dp"] == "central" and s["compress"] == "topk",
            "topk's error feedback needs a record of who took part, which central dp must not "
            "keep. Use int8.",
        ),
        (
            s["aggregator"] != "mean" and (masked or s["dp"] == "central"),
            f"Under {'secure_aggregation' if masked else 'central dp'} the server has only a sum, "
            "and aggregator is {aggregator}. Use mean.",
        ),
        (
            masked and packed,
            "A masked update is random, so compress cannot shrink it. Leave one out.",
        ),
        (
            packed and s["strategy"] == "fednova",
            "fednova steps by its extras, which compress leaves whole. Leave one out.",
        ),
        (
            masked and min(s["min_clients"], s["clients"]) < FEWEST_MASKED,
            f"secure_aggregation needs clients and min_clients of {FEWEST_MASKED} or more: in a "
            "sum of two, each can subtract its own update.",
        ),
        (
            masked and sampled > MOST_MASKED,
            f"secure_aggregation takes at most {MOST_MASKED} clients in a round, and this run "
            f"samples {sampled:,}. Set clients_per_round.",
        ),
    ]
