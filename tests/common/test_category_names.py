"""Tests that a name leaves a site only if another site has it too, and an identifier never."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from fedloom.client.schema_handler import build_schema_handler
from fedloom.common.errors import InputError
from fedloom.common.messages import ColumnSumsRequest, OutlineRequest, Request, Welcome
from fedloom.common.settings import ClientFiles, Experiment
from fedloom.common.tables import schema_agreement, site_summary, sites
from fedloom.common.tables.category_matching import hash_category, next_outline_requests
from fedloom.common.tables.identifiers import find_identifiers, repeating_identifiers
from fedloom.common.tables.schema import Schema
from fedloom.common.tables.source import LabeledTable
from fedloom.common.updates.checks import VECTOR
from support import free_port, hashes
from support.tables import patients, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore")

PERSON = np.repeat(np.arange(30), 10)  # 30 people, with ten visits each.
LETTERS = [chr(97 + n // 26) + chr(97 + n % 26) for n in PERSON]
SALT = b"salt"


def visits(seed=0, **columns):
    """Return a table of 300 visits, in which each person's age stays the same."""
    return patients(300, seed) | {"age": 40 + PERSON} | columns


def wards(**counts):
    """Return a column of 300 cells with each ward's name so many times, and the rest empty."""
    names = [name for name, count in counts.items() for _ in range(count)]
    return names + [""] * (300 - len(names))


@pytest.fixture
def site(tmp_path):
    """Return a function that gives the handler with which a real site answers the server."""

    def site(table, **settings):
        experiment = Experiment.from_values(
            {"target": "ill", "clients": 2, "holdout": 0} | settings
        )
        path = save(tmp_path / f"{len([*tmp_path.iterdir()])}.csv", table)
        return build_schema_handler(Welcome(), experiment, ClientFiles(local_data=path))

    return site


def ask(handler, work):
    return handler.answer(Request(work), lambda done: None)


def outline_of(handler, work, name):
    return next(each for each in ask(handler, work).reply.result.columns if each.name == name)


def categories(schema):
    return {column.name: column.categories for column in schema.columns if column.categories}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient", [f"Ada {each}" for each in LETTERS]),
        ("Patient", [f"P{n % 3}" for n in PERSON]),
        ("subject", PERSON),
        ("customer_no", PERSON),
        ("PatientNbr", 7 * PERSON),
        ("pid", PERSON),
        ("StoreID", PERSON),
        ("policy number", PERSON),
        ("who", [f"Ada {each.title()}" for each in LETTERS]),
        ("who", [f"C-{n:04}" for n in PERSON]),
        ("who", [f"{each}@example.org" for each in LETTERS]),
        ("who", 5000 + PERSON),
        ("who", 81_234_567 + 991 * PERSON),
    ],
)
def test_an_identifier_that_repeats_is_found_and_nothing_of_it_leaves(site, tmp_path, name, values):
    handler = site(visits(**{name: values}), clients=1)
    settings = Experiment.from_values({"target": "ill"}).table
    file = LabeledTable.read(tmp_path / "0.csv", settings)
    assert repeating_identifiers(file.table, file.rows, settings) == [name.casefold()]

    guesses = [hash_category(SALT, name.casefold(), str(value)) for value in values]
    for each in handler, replace(handler, num_sites=2):
        sent = outline_of(each, OutlineRequest(SALT, [name], guesses), name)
        assert (sent.kind, sent.categories, sent.hashes) == ("identifier", [], [])
    assert not ask(handler, ColumnSumsRequest([name])).upload[VECTOR][:-1].any()


def test_columns_that_only_resemble_identifiers_are_kept(tmp_path):
    visit = np.arange(300)
    table = visits(
        student=["yes", "no"] * 150,
        customer=["new", "regular", "lapsed"] * 100,
        member_no=PERSON % 2,
        HasPhone=PERSON % 2,
        birth_year=1950 + PERSON,
        week_no=visit % 52,
        education_num=PERSON % 16,
        diagnosis=[f"D{n}" for n in PERSON],
        job=[f"Senior {LETTERS[n % 23 * 10].title()}" for n in visit],
        altitude=1500 + visit % 47,
    )
    settings = Experiment.from_values({"target": "ill"}).table
    file = LabeledTable.read(save(tmp_path / "a.csv", table), settings)
    assert find_identifiers(file.table, file.rows, settings) == {}


def test_rows_are_grouped_by_people_first_and_never_by_notes_or_codes(tmp_path):
    visit = np.arange(300)
    table = visits(
        visit_id=visit // 2,
        patient=PERSON,
        row_id=visit,
        hospital_id=[7] * 300,
        admission_type_id=visit % 15,
        notes=[f"note {n}" for n in PERSON],
    )
    settings = Experiment.from_values({"target": "ill"}).table
    file = LabeledTable.read(save(tmp_path / "a.csv", table), settings)
    assert repeating_identifiers(file.table, file.rows, settings) == ["patient", "visit_id"]


def test_a_site_names_only_the_categories_whose_hashes_another_has_sent(site):
    north = site(visits(ward=wards(Acute=5, Birch=9, Cedar=4, Daisy=7)))
    south = site(visits(1, ward=wards(ACUTE=8, Cedar=30, Daisy=4, Elm=6)))
    steps, requests = [], [OutlineRequest()] * 2
    while requests:
        pairs = zip((north, south), requests, strict=True)
        outlines = [ask(handler, request).reply.result for handler, request in pairs]
        steps.append([outline.columns[-1] for outline in outlines])
        requests = next_outline_requests(requests, outlines)
    sent = [[(each.categories, len(each.hashes)) for each in step] for step in steps]
    assert sent == [[([], 0), ([], 0)], [([], 3), ([], 3)], [(["Acute"], 3), (["ACUTE"], 3)]]

    other_run = outline_of(north, OutlineRequest(SALT, ["ward"]), "ward")
    assert not set(other_run.hashes) & set(steps[1][0].hashes)
    assert not outline_of(north, OutlineRequest(b"", ["ward"]), "ward").hashes
    rare = OutlineRequest(SALT, ["ward"], [hash_category(SALT, "ward", "Cedar")])
    assert not outline_of(north, rare, "ward").categories


def test_no_hash_is_asked_for_if_one_site_takes_the_column_for_an_identifier(site):
    tables = [visits(who=[f"C-{n % size:04}" for n in PERSON]) for size in (30, 5, 5)]
    outlines = [ask(site(table), OutlineRequest()).reply.result for table in tables]
    requests = next_outline_requests([OutlineRequest()] * 3, outlines)
    assert [request.hashed_columns for request in requests] == [["smokes"]] * 3


def test_the_group_column_stays_at_the_site_whatever_its_values(site):
    handler = site(visits(ward=wards(Acute=150, Birch=150), bed=PERSON), group="Ward", clients=1)
    sent = outline_of(handler, OutlineRequest(SALT, ["ward"]), "ward")
    assert (sent.kind, sent.categories, sent.hashes) == ("group", [], [])
    sums = ask(site(visits(bed=PERSON), group="bed"), ColumnSumsRequest(["bed"])).upload[VECTOR]
    assert not sums[:-1].any()
    with pytest.raises(InputError, match="group column"):
        site(visits(bed=PERSON), group="bed", categorical="BED")


def test_a_single_site_names_its_ten_most_frequent_categories_and_no_more(site, tmp_path):
    counts = {f"ward {letter}": 5 + n for n, letter in enumerate("abcdefghijkl")}
    table = visits(ward=wards(**counts))
    guesses = [hash_category(SALT, "ward", name) for name in counts]
    sent = outline_of(site(table, clients=1), OutlineRequest(SALT, ["ward"], guesses), "ward")
    assert (sent.categories, sent.hashes) == ([*counts][2:], [])

    path = save(tmp_path / "sites/a.csv", table)
    for dataset, clients, kept in (path.parent, 1, [*counts][2:]), (path, 3, [*counts]):
        values = {"dataset": str(dataset), "target": "ill", "clients": clients, "min_samples": 1}
        schema = sites.partition_table(Experiment.from_values(values)).source.schema
        assert categories(schema)["ward"] == tuple(kept)
        assert bool(schema.pooled) == (clients == 1)


@pytest.fixture
def clinics(tmp_path):
    """Two sites. Every value that must stay at its site holds the word Secret."""
    for seed, name in enumerate("ab"):
        table = visits(
            seed,
            patient=[f"Secret {each}" for each in LETTERS],  # Both sites have these.
            carer=[f"Secret{name}{n % 6}" for n in PERSON],
            ward=["Acute", "Birch", f"Secret{name}"] * 100,
        )
        save(tmp_path / f"clinics/{name}.csv", table)
    return tmp_path / "clinics"


def files_with_secrets(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if b"Secret" in path.read_bytes()]


def test_a_simulation_says_what_it_left_out_or_pooled_and_stores_no_name(clinics, tmp_path, capsys):
    simulate(clinics, tmp_path / "run", verbose=True, report=True)
    schema = Schema.read(tmp_path / "run/schema.toml")
    assert categories(schema) == {"smokes": ("No", "Yes"), "ward": ("Acute", "Birch")}
    reasons = dict(schema.left_out), dict(schema.pooled)
    assert [[*each] for each in reasons] == [["carer", "patient"], ["ward"]]
    printed = "".join(capsys.readouterr())
    for name, reason in (reasons[0] | reasons[1]).items():
        assert "--categorical" in reason and f"({reason}): {name}." in printed
    assert "Secret" not in printed and not files_with_secrets(tmp_path / "run")

    simulate(clinics, tmp_path / "named", categorical="ward")
    named = Schema.read(tmp_path / "named/schema.toml")
    assert categories(named)["ward"] == ("Acute", "Birch", "Secreta", "Secretb")
    assert not named.pooled


@pytest.mark.slow
def test_real_sites_reach_the_schema_of_a_simulation_and_keep_their_names(
    fedloom, clinics, tmp_path
):
    simulate(clinics, tmp_path / "simulated")
    port = free_port()
    flags = "--clients 2 --target ill --solver sgd --rounds 2 --linger 0 --out run"
    server = fedloom.start(f"server --port {port} {flags}")
    clients = [
        fedloom.start(f"client 127.0.0.1:{port} --local-data clinics/{name}.csv --out kept-{name}")
        for name in "ab"
    ]
    for process in *clients, server:
        assert "Secret" not in process.wait()
    assert "ward: Acute, Birch" in clients[0].output
    expected = (tmp_path / "simulated/schema.toml").read_text()
    for folder in "run", "kept-a", "kept-b":
        assert (tmp_path / folder / "schema.toml").read_text() == expected
        assert not files_with_secrets(tmp_path / folder)
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulated")
    assert "test guesses" in (tmp_path / "kept-a/privacy.txt").read_text()


def test_a_released_run_resumes_with_its_stored_schema(clinics, tmp_path, monkeypatch):
    def clear_caches():
        sites.clear_table_cache()
        sites._partition_table.cache_clear()

    with monkeypatch.context() as released:  # The releases kept every category of five rows.
        released.setattr(site_summary, "find_identifiers", lambda *_: {})
        released.setattr(schema_agreement, "unmatched_name_limit", lambda _: 200)
        simulate(clinics, tmp_path / "stored", defaults_version=1)
        simulate(clinics, tmp_path / "unbroken", defaults_version=1, rounds=3)
    clear_caches()
    shutil.copytree(tmp_path / "stored", tmp_path / "edited")
    simulate(clinics, tmp_path / "stored", rounds=3)
    assert "patient" in categories(Schema.read(tmp_path / "stored/schema.toml"))
    assert hashes(tmp_path / "stored") == hashes(tmp_path / "unbroken")

    for path in clinics.iterdir():
        header, *rows = path.read_text().splitlines()
        path.write_text("\n".join([f"{header},pulse", *(f"{row},70" for row in rows)]))
    with pytest.raises(InputError, match="other data"):
        simulate(clinics, tmp_path / "edited", rounds=3)
