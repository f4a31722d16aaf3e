"""Real processes, killed and frozen at random. `make chaos` runs the long form."""

import os
import random
import signal
import time

import pytest

from support import events, free_port, hashes, metrics, wait_until
from support.tables import clinics, rows_of

pytestmark = pytest.mark.slow

LONG = os.environ.get("FEDLOOM_TESTS_CHAOS") == "long"
SETTINGS = "--dataset digits --clients 4 --batch-size 16"


def test_killing_the_server_at_any_moment_changes_no_bit(fedloom, tmp_path):
    rng, port, out = random.Random(1), free_port(), tmp_path / "run"
    command = f"server {SETTINGS} --port {port} --out run --rounds"
    clients = [fedloom.start(f"client 127.0.0.1:{port}") for _ in range(4)]
    for kill in range(20):
        server, before = fedloom.start(command, 100_000), len(metrics(out))
        if kill % 4 == 0:  # while it starts, and while clients join
            server.expect("Run folder")
            time.sleep(rng.uniform(0, 0.5))
        elif kill % 4 == 1:  # inside the writing of a checkpoint or of a result
            server.expect("Round [1-9]")
            deadline = time.monotonic() + 10
            while not any(out.glob(".*.tmp")) and time.monotonic() < deadline:
                pass
        else:
            wait_until(lambda before=before: len(metrics(out)) > max(before, 1))
            time.sleep(rng.uniform(0, 3 if LONG else 0.3))
        assert server.poll() is None, server.output
        server.kill()
        assert len(metrics(out)) >= before

    rounds = len(metrics(out)) + 2
    for process in fedloom.start(command, rounds), *clients:
        process.wait()
    fedloom.start(f"run {SETTINGS} --out calm --rounds", rounds).wait()
    assert [int(row["round"]) for row in metrics(out)] == list(range(rounds + 1))
    assert hashes(out) == hashes(tmp_path / "calm")
    assert len({(join["pid"], join["shard"]) for join in events(out, "join")[4:]}) == 4


def test_scaffold_keeps_its_bits_while_its_server_and_its_clients_are_killed(fedloom, tmp_path):
    rng, port, out = random.Random(3), free_port(), tmp_path / "run"
    # With a quorum of all four, a death costs a try and changes no round's participants.
    settings = f"{SETTINGS} --strategy scaffold --fraction 1 --min-clients 4 --rounds"
    server = f"server --port {port} --out run --linger 5 {settings}"
    commands = [f"{server} 100000", *[f"client 127.0.0.1:{port}"] * 4]
    processes = list(map(fedloom.start, commands))
    for blow in range(40 if LONG else 6):
        before = len(metrics(out))
        wait_until(lambda before=before: len(metrics(out)) > max(before, 1))
        time.sleep(rng.uniform(0, 0.3))
        victims = rng.sample(range(5), 5 if blow % 6 == 5 else rng.randint(1, 2))
        for victim in victims:
            assert processes[victim].poll() is None, processes[victim].output
            processes[victim].kill()
        for victim in victims:
            processes[victim] = fedloom.start(commands[victim])

    processes[0].kill()
    rounds = len(metrics(out)) + 2
    for process in fedloom.start(server, rounds), *processes[1:]:
        process.wait()
    fedloom.start(f"simulate --out calm {settings}", rounds).wait()
    assert hashes(out) == hashes(tmp_path / "calm") and len(hashes(out)) == rounds + 1
    assert not events(out, "lost_state")


def test_a_run_finishes_through_random_kills_and_freezes(fedloom, tmp_path):
    rng, port, out = random.Random(2), free_port(), tmp_path / "run"
    server = f"server {SETTINGS} --port {port} --out run --join-timeout 2 --linger 5"
    server += " --strategy scaffold --rounds"
    commands = [f"{server} 100000", *[f"client 127.0.0.1:{port}"] * 5]
    processes = list(map(fedloom.start, commands))
    processes[0].expect("Round 1/")
    for _ in range(80 if LONG else 12):
        victim = rng.randrange(len(processes))
        assert processes[victim].poll() is None, processes[victim].output
        if rng.random() < 0.6:
            processes[victim].kill()
            processes[victim] = fedloom.start(commands[victim])
        else:
            processes[victim].send(signal.SIGSTOP)
            time.sleep(rng.choice([0.5, 2, 16] if LONG else [0.5, 1]))  # 16 s outlasts the pings
            processes[victim].send(signal.SIGCONT)
        time.sleep(rng.uniform(0, 1))

    # The run was endless so that no blow could come too late. It now gets an end.
    reached = len(metrics(out))
    wait_until(lambda: len(metrics(out)) > reached + 2, "rounds after the last blow")
    processes[0].kill()
    rounds = len(metrics(out)) + 25
    for process in fedloom.start(server, rounds), *processes[1:]:
        process.wait()
    rows = metrics(out)
    assert [int(row["round"]) for row in rows] == list(range(rounds + 1))
    assert all(int(row["participants"]) >= 2 for row in rows[1:])
    assert max(float(row["test_accuracy"]) for row in rows) > 0.9
    assert not events(out, "lost_state")
    assert not any("Traceback" in process.output for process in fedloom.started)


class TableSites:
    """A server and three table sites, with their files in one folder."""

    NAMES = "abc"
    ROUNDS = 12 if LONG else 5

    def __init__(self, fedloom, folder, flags):
        self.fedloom, self.folder, self.port = fedloom, folder, free_port()
        self.flags = flags
        folder.mkdir()
        clinics(folder / "data", (150, 90, 400))
        for name in self.NAMES:
            (folder / name).mkdir()
            (folder / name / "metrics.csv").write_text(f"the own notes of {name}")
        self.running = {name: self.start(name) for name in ["server", *self.NAMES]}

    def start(self, name):
        folder = self.folder.name
        if name == "server":  # With a quorum of all three, a death changes no round's participants.
            command = (
                f"server --port {self.port} --out {folder}/run --target ill --model mlp "
                f"--clients 3 --min-clients 3 --rounds {self.ROUNDS} --compare-alone "
                f"--round-pause 0.2 --join-timeout 120 --linger 600 {self.flags}"
            )
        else:
            command = (
                f"client 127.0.0.1:{self.port} --local-data {folder}/data/{name}.csv "
                f"--name {name} --out {folder}/{name} --state-dir {folder}/state"
            )
        return self.fedloom.start(command)

    def restart(self, name):
        assert self.running[name].poll() in (None, 0), self.running[name].output
        self.running[name].kill()
        self.running[name] = self.start(name)

    def restart_with_an_edit(self, name, rng):
        """Check that the site is refused while its table differs, and then put the table back."""
        self.running[name].kill()
        table = self.folder / "data" / f"{name}.csv"
        original, before = table.read_text(), self.files(name)
        header, *rows = original.splitlines(keepends=True)
        row = rows.pop(rng.randrange(len(rows)))
        changed = "19," + row.partition(",")[2]
        table.write_text("".join([header, *rows, *rng.choice([[], [changed], [row, changed]])]))
        assert "has changed since" in self.start(name).wait(2)
        assert self.files(name) == before
        table.write_text(original)
        self.running[name] = self.start(name)

    def wait_for_step(self, step):
        """Wait for the end of a round, or after the last one, for the comparison and its end."""
        run = self.folder / "run"
        if step <= self.ROUNDS:
            wait_until(lambda: len(metrics(run)) > step, f"round {step}")
        else:
            kind = "comparing" if step == self.ROUNDS + 1 else "comparison"
            wait_until(lambda: events(run, kind) or "already finished" in self.server_log(), kind)

    def server_log(self):
        return self.running["server"].output

    def finish(self):
        for name in self.NAMES:
            self.running[name].wait()

    def files(self, name):
        """Return the content of each result file that a site has, wherever it lies."""
        paths = (self.folder / name).rglob("[!.]*")
        return {path.read_bytes() for path in paths if path.is_file() and path.suffix != ".txt"}


@pytest.mark.parametrize("seed", range(4 if LONG else 1))
@pytest.mark.parametrize("flags", ["--strategy ditto", "--secure-aggregation"])
def test_table_sites_get_the_unbroken_results_or_a_refusal_and_lose_no_file(
    fedloom, tmp_path, flags, seed
):
    rng = random.Random(f"{seed} {flags}")
    calm = TableSites(fedloom, tmp_path / "calm", flags)
    calm.finish()
    calm.running["server"].kill()

    sites = TableSites(fedloom, tmp_path / "broken", flags)
    last = sites.ROUNDS
    steps = [*sorted(rng.choices(range(1, last + 1), k=10 if LONG else 3)), last + 1, last + 2]
    blows = ["edit", *rng.choices(["edit", "site", "site", "server"], k=len(steps) - 3)]
    for step, blow in zip(steps, [*blows, "site", "site"], strict=True):
        sites.wait_for_step(step)
        time.sleep(rng.uniform(0, 0.2))
        name = rng.choice(sites.NAMES)
        if blow == "edit":
            sites.restart_with_an_edit(name, rng)
        else:
            sites.restart("server" if blow == "server" else name)
    sites.finish()

    # After the end, the sites run their commands again: as before, edited, and cut short.
    kept = {name: sites.files(name) for name in sites.NAMES}
    again, edited, killed = rng.sample(sites.NAMES, 3)
    sites.restart(again)
    sites.restart_with_an_edit(edited, rng)
    sites.restart(killed)
    sites.running[killed].expect("Finished")
    time.sleep(rng.uniform(0, 0.3))
    sites.restart(killed)
    sites.finish()

    assert hashes(sites.folder / "run") == hashes(calm.folder / "run")
    if flags != "--secure-aggregation":
        tables = [rows_of(each.folder / "run/sites.csv") for each in (sites, calm)]
        got, expected = ({row["site"]: row for row in rows} for rows in tables)
        assert got == expected and len(got) == 3
    for name in sites.NAMES:
        got, expected = sites.folder / name, calm.folder / name
        for file in "model.safetensors", "schema.toml", "sites.csv":
            assert (got / file).read_bytes() == (expected / file).read_bytes()
        # A site that was dead when a round was scored has no row for that round.
        rows, calm_rows = metrics(got), metrics(expected)
        assert rows[-1] == calm_rows[-1] and all(row in calm_rows for row in rows)
        assert len(rows) >= len(calm_rows) - len(steps)
        assert sites.files(name) == kept[name] and f"the own notes of {name}".encode() in kept[name]
    assert not any("Traceback" in process.output for process in fedloom.started)
