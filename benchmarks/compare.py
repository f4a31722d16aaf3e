"""fedloom beside Flower, pfl and a plain loop, taking turns on the same shards. See `make bench`.

Each trial is added to a file as it ends, so the same command goes on after an interruption.
"""

import argparse
import itertools
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import torch

from fedloom.common.host import cpu_count
from fedloom.common.settings import Experiment, MachineSettings
from fedloom.common.settings.config import flag
from fedloom.common.tasks.data import LoadOptions
from fedloom.common.tasks.registry import create_task
from fedloom.common.updates.weights import weights_of

CONTENDERS = Path(__file__).resolve().with_name("contenders")
ROUND_FLOPS = 50_000 * 35.0e6 + 10_000 * 12.3e6  # small-cnn: training, then evaluation
# A Ray node asks cloud metadata addresses when it starts, so peers get a network with no way out.
ISOLATED = [
    "unshare",
    "--user",
    "--map-root-user",
    "--net",
    "--pid",
    "--kill-child",
    "--mount-proc",
]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "-"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "FLWR_TELEMETRY_ENABLED": "0"}
QUIET |= {"FLWR_DISABLE_UPDATE_CHECK": "1"}
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": 18 << 20, "MALLOC_TRIM_THRESHOLD_": 128 << 20}
ALLOCATOR |= {"MALLOC_TOP_PAD_": 64 << 20, "MALLOC_ARENA_MAX": 1}  # as fedloom sets it for itself


@dataclass(frozen=True)
class Work:
    title: str
    rounds: int
    ours: tuple[str, ...]  # the commands; the first is what the others are compared with
    peers: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)
    trains: bool = True
    evaluates: bool = True  # in each round; otherwise the last round, which does, is not timed
    learns: bool = False  # whether the whole run counts, with another seed in each trial


SECURE = ("run", "run --secure-aggregation")
FAST, SEEDS = "simulate --recipe fast", (42, *range(1, 100))
FLOWERS = ("flower-simulated", "flower-deployed")
MANY = {"clients": 1000, "clients_per_round": 50, "batch_size": 10, "partition": "iid"}
WORKS = {
    "cifar": Work(
        "CIFAR-10, all 10 clients, 1 epoch, with evaluation",
        *(2, ("run", "simulate"), (*FLOWERS, "loop"), {"fraction": 1}),
    ),
    "empty": Work(
        "10 clients, no training or evaluation",
        *(21, ("run", "simulate"), FLOWERS, {"fraction": 1}),
        trains=False,
        evaluates=False,
    ),
    "many": Work(
        "1,000 clients of 50 images, 50 a round, batch 10",
        *(8, ("simulate",), ("pfl-simulated", "pfl-simulated on each core"), MANY),
        evaluates=False,
    ),
    "recipe": Work("The default shards and participants", 20, ("simulate", FAST), learns=True),
    "bf16": Work("The same, in two precisions", 2, (FAST, f"{FAST} --precision bf16")),
    "secure": Work("The default recipe", 3, SECURE),
    "secure-empty": Work(
        "The default recipe, no training or evaluation", 21, SECURE, trains=False, evaluates=False
    ),
}
TINY = {"dataset": "digits", "clients": 4, "clients_per_round": 3, "model": "small-cnn"}


def export_shards(settings, machine, folder):
    """fedloom's shards and first weights, as files that the peers read."""
    experiment = Experiment.from_values(settings)
    task = create_task(experiment)
    data = task.load_server_data(LoadOptions(machine))
    test = task.load_test(None, LoadOptions(machine))
    folder.mkdir(exist_ok=True)
    for shard in range(experiment.data.clients):
        rows, source = data.partition.rows(shard), data.train
        np.savez(folder / f"{shard}", pixels=source.images.pixels[rows], labels=source.labels[rows])
    np.savez(folder / "test", pixels=test.images.pixels, labels=test.labels)
    model = task.initial_model(experiment.schedule.seed)
    torch.save(weights_of(model), folder / "model.pt")


def trial(work, contender, tuned, shards, repeat, options):
    """The rounds' seconds, the last accuracy, and the peak memory of all its processes."""
    rounds = (
        options.rounds if work.evaluates and options.rounds and not work.learns else work.rounds
    )
    if contender == "flower-deployed" and not work.trains:
        rounds = 2  # Each takes a minute.
    given = {"clients": 10, "batch_size": 64, **work.settings, **(TINY if options.tiny else {})}
    given |= {"rounds": min(rounds, 2) if options.tiny else rounds}
    given |= {"eval_every": 1 if work.evaluates else rounds}
    given |= {"seed": SEEDS[repeat]} if work.learns else {}
    program, *words = contender.split()
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "rounds"), Path(folder, "output")
        about = {"contender": program, "tuned": tuned, "trains": work.trains}
        about |= {"shards": str(shards), "log": str(log), "launched": time.time()}
        env = os.environ | {"BENCH": json.dumps(given | about)}
        if contender in work.ours:
            given |= {"device": "cpu"} | (
                {"data_dir": options.data_dir} if options.data_dir else {}
            )
            flags = [str(word) for name, value in given.items() for word in (flag(name), value)]
            command = [
                sys.executable,
                CONTENDERS / "ours.py",
                program,
                *words,
                *flags,
                "--no-report",
            ]
        else:
            programs = options.peers.absolute() / "bin"
            env |= QUIET | {name: str(value) for name, value in ALLOCATOR.items() if tuned}
            env |= {"PATH": f"{programs}:{env['PATH']}", "FLWR_HOME": f"{folder}/flower"}
            env |= {"RAY_ADDRESS": "local", "RAY_TMPDIR": folder}  # and no cluster that it finds
            env |= {"PYTHONPATH": str(CONTENDERS), "CUDA_VISIBLE_DEVICES": ""}
            spread = (
                ["-m", "torch.distributed.run", f"--nproc-per-node={cpu_count()}"] if words else []
            )
            spread += ["--master-addr=127.0.0.1", "--master-port=29500"] if words else []
            command = [*ISOLATED, programs / "python", *spread, CONTENDERS / f"{program}.py"]
        with output.open("wb") as file:
            process = psutil.Popen(command, cwd=folder, env=env, stdout=file, stderr=file)
        peak = peak_memory(process, watch=work.evaluates)
        rows = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
        if process.returncode or len(rows) != given["rounds"]:
            sys.exit(f"{contender} failed:\n{output.read_text()[-6000:]}")
    return {
        "seconds": [row["seconds"] for row in (rows if work.evaluates else rows[:-1])],
        "accuracy": [rows[-1]["accuracy"]] * work.trains,
        "memory": [peak / 1e6] * work.evaluates,
        "launch": [rows[0]["launch"]] if "launch" in rows[0] else [],
        "curve": [row["accuracy"] for row in rows] * work.learns,
        "training": [row["training"] / row["seconds"] for row in rows[:-1] if "training" in row],
    }


def peak_memory(process, watch):
    """Proportional set size, which counts a shared page once. It is slow to read, so: rarely."""
    peak = 0
    try:
        while True:
            with suppress(psutil.TimeoutExpired):
                process.returncode = process.wait(3 if watch else None)
                return peak
            total = 0
            for member in process, *process.children(recursive=True):
                with suppress(psutil.Error):
                    total += member.memory_full_info().pss
            peak = max(peak, total)
    finally:
        with suppress(psutil.Error):
            process.kill()


def yardsticks():
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    importing, matrix, rates = time.monotonic() - began, torch.randn(1024, 1024), []
    torch.set_num_threads(cpu_count())
    for _ in range(20):
        began = time.perf_counter()
        matrix @ matrix
        rates.append(2 * 1024**3 / (time.perf_counter() - began))
    return {"import": [importing], "flops": [max(rates)]}  # A limit is the best that was seen.


def figure(values, digits=3):
    if not values:
        return ""
    low, middle, high = (f"{f(values):.{digits}g}" for f in (min, statistics.median, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def report(trials, tiny):
    def pooled(work, contender, tuned, name):
        same = (t for t in trials if t["key"][1:] == [work, contender, tuned])
        return [value for each in same for value in each[name]]

    for name, work in WORKS.items():
        bases = [pooled(name, command, False, "seconds") for command in work.ours]
        if not all(bases):
            continue
        against = " and ".join(f"`{command}`'s" for command in work.ours)
        print(f"\n{work.title}. Median (least to most).\n")
        print(f"| | Seconds a round | Times {against} | Accuracy, % | Peak PSS, MB |")
        print("| --- | --- | --- | --- | --- |")
        for contender, tuned in entrants(work, with_peers=True):
            if seconds := pooled(name, contender, tuned, "seconds"):
                who = f"fedloom {contender}" if contender in work.ours else contender
                ratios = (statistics.median(seconds) / statistics.median(base) for base in bases)
                ratio = ", ".join(f"{each:.2f}" for each in ratios)
                score = figure([100 * a for a in pooled(name, contender, tuned, "accuracy")])
                memory = figure(pooled(name, contender, tuned, "memory"), 5)
                cells = who + ", tuned" * tuned, figure(seconds), ratio, score, memory
                print(f"| {' | '.join(cells)} |")
        if work.learns:
            report_learning(*([t for t in trials if t["key"][1:3] == [name, c]] for c in work.ours))
    if shares := pooled("many", "simulate", False, "training"):
        print(f"\nWith many clients, a worker trains for {figure(shares, 2)} of its time.")
    print(f"\nimport torch: {figure(pooled('machine', '', False, 'import'))} s.")
    if launches := pooled("cifar", "run", False, "launch"):
        print(f"fedloom run, from launch to the first request: {figure(launches)} s.")
    flops = max(pooled("machine", "", False, "flops"))
    print(f"Matrix multiplication on all cores: {flops / 1e9:.0f} GFLOP/s.")
    if not tiny and (seconds := pooled("cifar", "simulate", False, "seconds")):
        share = ROUND_FLOPS / statistics.median(seconds) / flops
        print(f"On CIFAR-10, fedloom simulate ran at {share:.0%} of that.")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor, python = next(names, platform.machine()), platform.python_version()
    print(f"{processor}, {cpu_count()} cores, Python {python}, torch {version('torch')}.")


def report_learning(plains, recipes):
    print()
    for seed, plain, recipe in zip(SEEDS, plains, recipes, strict=False):
        whole, mark = sum(plain["seconds"]), plain["curve"][-1]
        clock = list(itertools.accumulate(recipe["seconds"]))
        there = [at for at, score in zip(clock, recipe["curve"], strict=True) if score >= mark]
        sooner = f"{whole / there[0]:.1f} times sooner" if there else "never"
        print(
            f"Seed {seed}: {recipe['curve'][-1]:.2%} in {clock[-1] / whole:.2f} of the defaults' "
            f"{whole:.0f} s. It has their {mark:.2%} {sooner}."
        )


def entrants(work, with_peers):
    kinds = (False, True) if work.trains else (False,)
    peers = [(peer, tuned) for peer in work.peers for tuned in kinds] if with_peers else []
    return [(command, False) for command in work.ours] + peers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"Any of {', '.join(WORKS)}. Unset: all.")
    parser.add_argument("--peers", type=Path, help="The environment that has Flower and pfl.")
    parser.add_argument(
        "--without", nargs="*", default=[], help="Contenders to leave out, or plain."
    )
    parser.add_argument("--data-dir", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="In a trial that evaluates each round.")
    parser.add_argument("--results", type=Path, default=Path("build/bench.jsonl"))
    parser.add_argument("--tiny", action="store_true", help="On digits, only to see that it works.")
    options = parser.parse_args()
    if sys.platform != "linux" or {*options.works} - {*WORKS} or (options.tiny and options.peers):
        parser.error("it needs Linux, a work from the list, and no peers with --tiny")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contender ends too
    options.results.parent.mkdir(exist_ok=True)
    options.results.touch()
    trials = [json.loads(line) for line in options.results.read_text().splitlines()]

    def once(key, measure, *arguments):
        if not any(each["key"] == key for each in trials):
            print("Measuring", *key, file=sys.stderr, flush=True)
            trials.append({"key": key, **measure(*arguments)})
            with options.results.open("a") as file:
                print(json.dumps(trials[-1]), file=file)

    machine = MachineSettings(data_dir=options.data_dir or os.environ.get("FEDLOOM_DATA_DIR"))
    with tempfile.TemporaryDirectory() as folder:
        works = {name: WORKS[name] for name in options.works or WORKS}
        for name, work in works.items():
            if not options.tiny:  # This also decodes the data, before any clock runs.
                export_shards(work.settings, machine, Path(folder, name))
        for repeat in range(options.repeats):
            once([repeat, "machine", "", False], yardsticks)
            for name, work in works.items():
                for entrant in entrants(work, options.peers):
                    is_plain = entrant in [(peer, False) for peer in work.peers if work.trains]
                    names = {entrant[0], "plain"} if is_plain else {entrant[0]}
                    if names.isdisjoint(options.without):
                        about = work, *entrant, Path(folder, name), repeat, options
                        once([repeat, name, *entrant], trial, *about)
    report(trials, options.tiny)


if __name__ == "__main__":
    main()
