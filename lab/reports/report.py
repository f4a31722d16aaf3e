"""The report: each picture as a PNG, and all of them in one page that needs no other file."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ...common.errors import InputError
from ...common.files import replace
from ...common.text import count, listed
from ...server.evaluation.scores import is_ranked
from ...server.monitoring.dashboard.figures import MOST_OWN, own_among
from ...server.monitoring.dashboard.together import answer
from ...server.storage.tables import partition_csv
from . import fonts, methods, page, plots, setup, together
from .comparison import StoredRun, by_label, early_endings, on_equal_terms, read_run, writing_to
from .drawing import MOST_BARS, STYLE, class_label
from .log import Attendance, attendance, read_events
from .summary import Summary, readable, summarise

Figures = dict[str, Figure | None]  # by the name of the file

DRIFT = "Distance between the clients' models"
PICTURES = {
    *("curves", "holdout", "partition", "class-accuracy", "participation", "shards-by-round"),
    *("accuracy", "loss", "rounds-to-target", "layers", "drift", "epsilon", "sites"),
    *("distances", "rules", "clock", "personal"),
    *(f"figure-{number + 1}" for number in range(MOST_OWN)),
}


def write_report(folders: Sequence[Path], out: Path, target: float | None = None) -> Path:
    runs = [read_run(folder) for folder in folders]
    return write_page(runs, summarise(runs, target), out)


def write_page(runs: Sequence[StoredRun], summary: Summary, out: Path) -> Path:
    runs = on_equal_terms(runs)
    first, alone = runs[0], len(runs) == 1
    sites = [*first.site_names, *(row["site"] for row in first.sites or ())]
    with _drawing([*first.classes, *sites, *by_label(runs), *summary.others]):
        figures, above, below = _of_one(first, summary) if alone else _of_several(runs, summary)
        pictures = {name: (str(f.get_label()), _png(f)) for name, f in figures.items() if f}
    title = first.folder.resolve().name if alone else f"{len(runs)} runs compared"
    above += [page.paragraph(note) for note in summary.notes]
    above += [page.paragraph(doubt, warning=True) for doubt in summary.doubts]
    verdict = answer(first.experiment, first.sites) if alone else None
    sections = together.section(verdict, pictures.get("sites")) + setup.columns(runs)
    gallery = [picture for name, picture in pictures.items() if name != "sites"]
    parts = [
        *above,
        *_never_counted(summary.never_counted),
        *sections,
        *[page.heading("Training")] * bool(sections and gallery),
        page.gallery(gallery),
        *below,
        *setup.settings(runs),
    ]
    with writing_to(out):
        _remove_outdated(out, keep=pictures)
        for name, (_, png) in pictures.items():
            replace(out / f"{name}.png", png)
        replace(out / "report.html", page.document(title, parts))
    return out / "report.html"


def write_partition(counts: Mapping[str, Sequence[int]], out: Path) -> None:
    if any(out.glob("checkpoint.*")):
        raise InputError(f"{out} holds a run, with its own partition.csv. Choose another --out.")
    with _drawing(counts), writing_to(out):
        replace(out / "partition.csv", partition_csv(counts))
        replace(out / "partition.png", _png(plots.class_distribution(counts)))


def _of_one(run: StoredRun, summary: Summary) -> tuple[Figures, list[str], list[str]]:
    """The figures, and what stands above and below them."""
    experiment, is_result = run.experiment, run.ending.is_result
    above = [page.paragraph(run.outcome, warning=not is_result)]
    if is_result:
        above.append(page.table([row[2:] for row in readable(summary)]))
    if not run.rows:
        return {}, above, []

    federated, groups = not experiment.mode.centralised, by_label([run])
    distances = methods.distances_in(read_events(run.folder), run.ending.round)
    has_split = federated and any(map(any, run.counts.values()))
    figures: Figures = {
        "sites": together.picture(run.sites or ()),
        "curves": plots.curves(run),
        "holdout": plots.holdout(run),
        **_numbered(plots.own_figure(run, name) for name in own_among(run.figures)),
        "partition": plots.class_distribution(run.counts, run.site_names) if has_split else None,
        "class-accuracy": plots.class_accuracy(run),
        "drift": plots.bands(groups, "client_drift", DRIFT),
        "epsilon": plots.privacy_spent(groups),
        "participation": plots.participation(run),
        "clock": methods.by_clock(groups),
        "distances": methods.distances(run, distances),
    }
    below = methods.far_section(run, distances)
    if federated and run.ending.round:
        below.append(page.heading("Who took part"))
        if experiment.privacy.dp == "central":
            below.append(page.paragraph("Under central differential privacy, this is not shown."))
        else:
            who = attendance(read_events(run.folder), run.ending.round)
            figures["shards-by-round"] = plots.shards_by_round(run, who)
            below += _who_took_part(run, who)
    if federated and run.statement:
        below += [page.heading("Privacy statement"), page.lists(run.statement)]
    return figures, above, below + _classes(run)


def _of_several(
    runs: Sequence[StoredRun], summary: Summary
) -> tuple[Figures, list[str], list[str]]:
    winners = [place for place, row in enumerate(summary.rows) if row["winner"]]
    above = [page.table(readable(summary), winners)]
    below = []
    if endings := early_endings(runs):
        below = [page.heading("Runs that ended early"), page.table([("run", "ending"), *endings])]

    results = {
        label: kept
        for label, group in by_label(runs).items()
        if (kept := [run for run in group if run.ending.is_result])
    }
    if not results:
        return {}, above, below
    # The first run may be one that nobody has scored.
    first = max(itertools.chain(*results.values()), key=lambda run: any(map(is_ranked, run.rows)))
    target = summary.target
    figures = {
        "rules": methods.rules_against_attacks(by_label(runs)),
        "personal": methods.beside_alone(results),
        "clock": methods.by_clock(results),
        "accuracy": plots.bands(results, first.column("accuracy"), "Accuracy"),
        "loss": plots.bands(results, first.column("loss"), "Loss"),
        **_numbered(plots.bands(results, column) for column in summary.others[:MOST_OWN]),
        "rounds-to-target": plots.rounds_to_target(results, target) if target else None,
        "drift": plots.bands(results, "client_drift", DRIFT),
        "epsilon": plots.privacy_spent(results),
        "layers": plots.layer_statistics(results),
    }
    return figures, above, below


def _numbered(figures: Iterable[Figure | None]) -> Figures:
    """A user's name for a figure may not suit a file."""
    return {f"figure-{number}": figure for number, figure in enumerate(figures, 1)}


def _never_counted(sites: Sequence[tuple[str, str]]) -> list[str]:
    text = "Never counted: nothing of these sites is in the model."
    text += f" The first {MOST_BARS} are listed." * (len(sites) > MOST_BARS)
    rows = [("site", "cause"), *sites[:MOST_BARS]]
    return [page.paragraph(text, warning=True), page.table(rows)] if sites else []


def _who_took_part(run: StoredRun, who: Attendance) -> list[str]:
    parts, shards = [], run.experiment.data.clients
    if unknown := [n for n in range(1, run.ending.round + 1) if n not in who.counted]:
        parts.append(page.paragraph(f"Rounds that events.jsonl does not have: {_spans(unknown)}."))
    if not who.counted:
        return parts

    def label(shard: int) -> str:
        """The site's name too, where a client of another name has held its data."""
        name = run.site_names[shard] if run.site_names else ""
        return f"{shard}: {name}" if name and name not in who.holders.get(shard, ()) else str(shard)

    rows = [["shard", "held by", "rounds in which its update counted"]] + [
        [label(shard), listed(who.held_by(shard)), _spans(who.rounds_of(shard)) or "none"]
        for shard in range(min(shards, MOST_BARS))
    ]
    if any(who.vouched.values()):
        rows[0].insert(2, "vouched for by an invite")
        for shard, row in enumerate(rows[1:]):
            row.insert(2, listed(who.vouched_for(shard)) or "nobody")
    parts.append(page.table(rows if who.holders else [row[::2] for row in rows]))
    if (more := shards - MOST_BARS) > 0:
        parts.append(page.paragraph(f"events.jsonl has the other {count(more, 'shard')}."))
    return parts


def _spans(numbers: Iterable[int]) -> str:
    """1, 2, 3 and 7 become "1-3, 7"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)


def _classes(run: StoredRun) -> list[str]:
    """The browser may have a font for a name that the pictures can only number."""
    if all(map(fonts.can_draw, run.classes)):
        return []
    names = [(class_label(name, n), name) for n, name in enumerate(run.classes)]
    return [
        page.heading("Classes"),
        page.paragraph("No font that is installed has all their letters, so some are numbered."),
        page.table([("in the pictures", "name"), *names]),
    ]


def _remove_outdated(out: Path, keep: Iterable[str]) -> None:
    """Pictures of the previous report that this one lacks. A user's own are not in that page."""
    if not (out / "report.html").is_file():
        return
    previous = (out / "report.html").read_bytes()
    for path in (out / f"{name}.png" for name in PICTURES.difference(keep)):
        if path.is_file() and base64.b64encode(path.read_bytes()) in previous:
            path.unlink()


@contextmanager
def _drawing(names: Iterable[str]) -> Iterator[None]:
    with matplotlib.rc_context(STYLE | {"font.family": fonts.families_for(names)}):
        yield


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=180)
    return file.getvalue()
