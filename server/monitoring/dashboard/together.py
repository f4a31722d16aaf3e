"""Are the sites better off together? The answer, as the dashboard and the report both give it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ....common.comparison import CAVEAT, FILE, WAYS, metrics_in, verdict, with_interval
from ....common.settings import Experiment
from ....common.text import count, listed
from ...state import Row
from ...storage.checkpoint import Checkpoint
from .figures import MOST_OWN, USUAL, title_of

QUESTION = "Are we better off together?"
MOST_SITES, MOST_METRICS = 50, len(USUAL) + MOST_OWN
METHOD = (
    "Each site scores two models on its own holdout: the federation's, and one that it has trained "
    "alone. The verdict pairs them on the same rows, so it can be firm where the intervals overlap."
)
CAVEAT_WITHOUT_ACCURACY = "The brackets hold 95% intervals. A holdout of 40 rows proves little."
WITHHELD = (
    "Under {} only a site sees how it does alone, so the run has no rows. Each has its own "
    f"{FILE}: beside its model, or in a simulation below clients/ in the run folder."
)
NOT_YET = "There is no answer yet: each site trains alone after the last round."


@dataclass(frozen=True)
class SiteRow:
    site: str
    size: str  # as in "40 of 200 held out"
    scores: list[list[str]]  # for each metric, together and then alone
    verdict: str
    firm: str  # "together" or "alone" if that is better beyond chance


@dataclass(frozen=True)
class Answer:
    text: str
    warning: str = ""
    notes: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)  # their titles
    rows: list[SiteRow] = field(default_factory=list)


def sites_in(checkpoint: Checkpoint) -> list[Row] | None:
    """None until the sites have been asked about the last round's model."""
    is_asked = checkpoint.notes.get("compared", {}).get("round") == checkpoint.state.round
    return checkpoint.sites if is_asked else None


def answer(experiment: Experiment, sites: Sequence[Row] | None) -> Answer | None:
    """None for a run that does not ask."""
    if not experiment.schedule.compare_alone:
        return None
    if not experiment.hears_scores:
        is_noised = experiment.privacy.dp != "none"
        return Answer(
            WITHHELD.format("differential privacy" if is_noised else "secure aggregation")
        )
    if not sites:
        return Answer(NOT_YET if sites is None else "No site has told how it does alone.")

    metrics, shown = metrics_in(sites), chosen(sites, MOST_SITES)
    notes = [CAVEAT if "accuracy" in metrics else CAVEAT_WITHOUT_ACCURACY, METHOD]
    if len(shown) < len(sites):
        notes += [
            f"The table has {len(shown)} of {len(sites):,} sites, with room first for those that "
            f"did better alone. {FILE} has all."
        ]
    if (more := len(metrics) - MOST_METRICS) > 0:
        notes += [f"{FILE} has {count(more, 'more metric')}."]
    losers = [row["site"] for row in sites if _firm(row) == "alone"]
    return Answer(
        _tally(sites),
        f"Better off alone, beyond chance: {listed(losers)}." if losers else "",
        notes,
        [title_of(name) for name in metrics[:MOST_METRICS]],
        [_in_words(row, metrics[:MOST_METRICS]) for row in shown],
    )


def chosen(sites: Sequence[Row], most: int) -> list[Row]:
    """In their own order. A site that is better off alone is the last to be left out."""

    def urgency(place: int) -> tuple[bool, bool]:
        return _firm(sites[place]) != "alone", sites[place]["better"] != "alone"

    return [sites[place] for place in sorted(sorted(range(len(sites)), key=urgency)[:most])]


def judges(sites: Sequence[Row]) -> list[str]:
    """The metrics that decide the verdicts. All sites normally have the same one."""
    return list(dict.fromkeys(row["judged_by"] for row in sites if row["judged_by"]))


def _firm(row: Row) -> str:
    return str(row["better"]) if row["beyond_chance"] == "yes" else ""


def _tally(sites: Sequence[Row]) -> str:
    if not (names := judges(sites)):
        return "There is no verdict: that takes an accuracy, an MAE or a loss on a holdout."
    together, alone = (sum(row["better"] == way for row in sites) for way in WAYS)
    unsure = together + alone - sum(_firm(row) in WAYS for row in sites)
    return (
        f"By {' or '.join(title_of(name, capital=False) for name in names)}, {together:,} of "
        f"{count(len(sites), 'site')} did better together and {alone:,} alone."
    ) + f" For {unsure:,} of them the difference may be chance." * bool(unsure)


def _in_words(row: Row, metrics: Sequence[str]) -> SiteRow:
    scores = [[with_interval(row, name, way) for way in WAYS] for name in metrics]
    held = row["holdout_samples"]
    size = f"{held:,} of {held + row['samples']:,} held out"
    return SiteRow(row["site"], size, scores, verdict(row), _firm(row))
