"""summary.tex and summary.md, and the plots that go with them."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy.stats import ttest_rel

from fedloom.lab.reports import comparison_plots
from fedloom.lab.reports.labels import group_by_label
from fedloom.lab.reports.paper_table import paper_tables
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.report_folder import write_summary
from fedloom.lab.reports.significance import paired_p_value
from fedloom.lab.reports.summary import summarize
from fedloom.lab.reports.table_formats import to_markdown
from fedloom.server.monitoring.view import TunedSetting
from support import lacking, own
from support.views import make_view


def cell(label, finals, tuned=(), **settings):
    """A run of two rounds for each final accuracy. One whose accuracy is None is interrupted."""
    runs = []
    for seed, final in enumerate(finals):
        accuracies = [0.1, 0.5] if final is None else [0.1, 0.5, final]
        rows = [
            {"round": n, "test_accuracy": accuracy, "bytes_up": 2e6 * n}
            for n, accuracy in enumerate(accuracies)
        ]
        values = {"rounds": 2, "seed": seed} | settings
        runs.append(make_view(values, rows, label=label, tuned=tuned))
    return runs


def markdown(runs, target=None):
    return to_markdown(paper_tables(summarize(runs, target)))


def bold(runs):
    blocks = paper_tables(summarize(runs))[0].blocks
    return [(name, row[0].text) for name in blocks for row in blocks[name] if row[1].is_bold]


def test_the_p_value_is_scipys():
    for size in 2, 3, 10:
        a, b = np.random.default_rng(size).normal(size=(2, size))
        assert paired_p_value([*(a - b)]) == pytest.approx(ttest_rel(a, b).pvalue)
    assert paired_p_value([0.3]) == paired_p_value([0, 0]) == 1


def test_an_entry_is_bold_only_if_it_beats_every_other_seed_by_seed():
    base = cell("Base", [0.60, 0.70, 0.80], lr=1)
    steady = cell("Steady", [0.61, 0.711, 0.812], lr=2)  # Far within the deviation over seeds.
    erratic = cell("Erratic", [0.85, 0.55, 0.60], lr=3)  # It is third, and sometimes the best.
    assert bold(base + steady) == [("", "Steady")]
    assert bold(base + steady + erratic) == []
    assert bold(base + cell("Lucky", [0.9, 0.71, 0.81], lr=2)) == []
    assert bold(base[:1] + steady[:1]) == []
    assert bold(base + cell("Fragile", [0.7, 0.801, None], lr=2)) == []
    assert bold(base + steady + cell("Pooled", [0.9] * 3, centralised=True)) == [("", "Steady")]


def test_methods_are_compared_within_each_problem():
    runs = [
        *cell("A", [0.60, 0.62], alpha=0.1),
        *cell("B", [0.70, 0.721], alpha=0.1, strategy="fedprox"),
        *cell("A", [0.90, 0.60], alpha=1),
        *cell("B", [0.80, None], alpha=1, strategy="fedprox"),
    ]
    assert markdown(runs, 0.7).splitlines()[:8] == [
        "| Method | Test accuracy (%) | Rounds to 70% | Upload (MB) to 70% |",
        "| --- | ---: | ---: | ---: |",
        "| *alpha 0.1* |  |  |  |",
        "| A | 61.0 ± 1.4 | not reached | - |",
        "| B | **71.0 ± 1.5** | 2.0 ± 0.0 | 6.0 ± 0.0 |",
        "| *alpha 1* |  |  |  |",
        "| A | 75.0 ± 21.2 | 2.0 (1 of 2) | 6.0 (1 of 2) |",
        "| B | 80.0 (1 of 2) | 2.0 (1 of 2) | 6.0 (1 of 2) |",
    ]
    assert list(group_by_label(runs))[:2] == ["A, alpha 0.1", "B, alpha 0.1"]


def test_without_validation_the_table_has_the_last_score_and_no_best():
    table = markdown(cell("Falls", [0.2, 0.2]) + cell("Rises", [0.6, 0.6], lr=1))
    assert "| Falls | 20.0 ± 0.0 |" in table and "best" not in table and "50.0" not in table


def test_the_worst_tenth_is_the_mean_of_the_worst_clients(tmp_path):
    def evaluate(model, data):  # A site's score is its number, which is in its inputs.
        return {"accuracy": float(next(iter(data))[0][0]) / 100, "loss": 1.0}

    sites = []
    for number in range(15):
        inputs = own.X[:100].clone()
        inputs[:, 0] = number
        sites.append(own.TensorDataset(inputs, own.Y[:100]))
    settings = {"rounds": 1, "holdout": 0.3, "local_steps": 1, "out": tmp_path}
    result = own.simulate(train=sites, test=None, evaluate=evaluate, **settings)
    assert result.history[-1]["worst_tenth_accuracy"] == pytest.approx((0.00 + 0.01) / 2)
    table = markdown([make_view({"rounds": 1}, result.history)])
    assert "Worst tenth accuracy (%) |" in table and "| 0.5 |" in table


def test_the_latex_compiles_alone_and_in_a_paper_and_labels_stay_text(tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        lacking("Debian's texlive-latex-base and poppler-utils are not installed")
    odd = r"[a] 5% & #1 $x_{y}^~ \input{z} <|> μ=Λ é 中"
    tuned = (TunedSetting("option.my_beta", 0.5, (0.1, 0.5)),)
    runs = cell("*", [0.6, 0.7]) + cell(odd, [0.8, 0.901], tuned, lr=1)
    write_summary(runs, summarize(runs, 0.7), tmp_path, print)
    paper = r"\documentclass{article}\begin{document}\input{summary.tex}The end.\end{document}"
    (tmp_path / "paper.tex").write_text(paper)

    def compiled(name):
        run = {"cwd": tmp_path, "check": True, "capture_output": True, "text": True}
        subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", name], **run)
        return subprocess.run(["pdftotext", "-layout", f"{name}.pdf", "-"], **run).stdout

    text = compiled("summary")
    assert "[a] 5% & #1 $x" in text and r"\input{z}" in text and "0.5 (highest)" in text
    assert "Overfull" not in (tmp_path / "summary.log").read_text(errors="replace")
    assert "The end." in compiled("paper")
    escaped = r"| \[a\] 5% \& #1 \$x\_{y}^\~ \\input{z} \<\|\> μ=Λ é 中 | **85.0 ± 7.1** |"
    assert escaped in (tmp_path / "summary.md").read_text(encoding="utf-8")


def test_identical_curves_differ_in_dashes_and_markers():
    rows = [{"round": n, "test_accuracy": n / 20} for n in range(18)]
    runs = [make_view({"lr": lr}, rows) for lr in (1, 2, 3)]
    lines = comparison_plots.plot_mean_scores(group_by_label(runs), "accuracy").axes[0].lines
    for part in "get_linestyle", "get_marker", "get_markevery":
        assert len({getattr(line, part)() for line in lines}) == 3


def test_each_plot_is_also_a_pdf_and_each_problem_has_one(tmp_path):
    runs = [run for a in (0.1, 1) for lr in (1, 2) for run in cell("", [0.6], alpha=a, lr=lr)]
    write_page(runs, summarize(runs), tmp_path)
    pdfs = {path.stem: path.read_bytes() for path in tmp_path.glob("*.pdf")}
    assert pdfs.keys() == {path.stem for path in tmp_path.glob("*.png")}
    assert pdfs.keys() == {"accuracy", "problem-1", "problem-2"}
    assert all(pdf.startswith(b"%PDF") and b"Type3" not in pdf for pdf in pdfs.values())
