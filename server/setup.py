"""From the settings to a run's parts: the one place on the server that asks which mode is on."""

import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from ..common import files
from ..common.device import choose_device, worker_thread
from ..common.models.saved import load_saved
from ..common.parts import find_part
from ..common.pretrained import base
from ..common.privacy.records import refuse_coupling
from ..common.settings import Experiment, Limits, Machine, Output
from ..common.settings.attack import COLLUDING
from ..common.strategies import build_strategy
from ..common.strategies.fedavg import FedAvg
from ..common.tables.schema import Schema
from ..common.tasks.problem import Problem
from ..common.updates.checks import Bounds
from ..common.updates.codecs import build_codec
from ..common.updates.codecs.masks import Masks
from ..common.updates.layout import Layout
from ..common.updates.weights import Weights, load_weights, weights_of
from ..proto import federation_pb2 as pb
from . import aggregation
from .aggregation.aggregator import Aggregator, Plan
from .aggregation.collusion import Collusion
from .aggregation.held import Watched
from .aggregation.hooked import Hooked
from .aggregation.measured import Measured
from .alone import CompareAlone
from .base import BaseOffer
from .buffered import Buffered
from .coordination.absentees import Absentees
from .coordination.coordinator import Coordinator
from .coordination.driver import Driver
from .coordination.events import Events
from .coordination.sample_counts import SampleCounts
from .coordination.schedule import Schedule
from .coordination.selection import PowerOfChoice, Selective
from .disclosure import Disclosure
from .evaluation.evaluator import Evaluator
from .evaluation.hints import Hints
from .privacy.adaptive import AdaptiveMean
from .privacy.budget import CentralBudget, LocalBudget, PrivacyBudget
from .privacy.central import NoisedMean, Poisson
from .privacy.disclosure import CentralDisclosure, LocalDisclosure
from .privacy.records import RecordBudget
from .privacy.statement import statement_of
from .privacy.unmasked_sums import SameOrDisjoint, UnmaskedSums
from .privacy.unmasking import Masked, MaskedMean, secure_round
from .round import Parts, collect, run_round
from .run import Budget, Play, Run
from .schema import agree_on_schema
from .soundness import refuse_unsound
from .storage.checkpoint import Checkpoint, has_run, load_checkpoint
from .storage.record import Record
from .storage.resuming import first_checkpoint
from .storage.run_folder import RunFolder

UPLOAD_BUDGET = 64 << 20  # bytes of uploads in flight, though never fewer than two uploads
DISCLOSURES = {"central": CentralDisclosure, "local": LocalDisclosure}


@contextmanager
def open_run(
    experiment: Experiment,
    problem: Problem,
    limits: Limits,
    machine: Machine,
    output: Output,
    strategy: FedAvg | None = None,
    *,
    keep_leases: bool = True,
) -> Iterator[Run]:
    """The run in the folder that `output` names, new or to resume, and locked meanwhile.

    Without `keep_leases`, no shard is reserved across a restart: the clients end with the server.
    """
    device, strategy = choose_device(machine), strategy or build_strategy(experiment.strategy)
    path = output.out or Path("runs", experiment.folder_name())
    if problem.with_schema and (saved := load_checkpoint(path)) and "schema" in saved.notes:
        problem = problem.with_schema(Schema.parse(saved.notes["schema"]))
    model, layout = _first_model(experiment, problem, strategy, limits, path)

    with ExitStack() as stack:
        folder, first = stack.enter_context(closing(RunFolder(path))), weights_of(model)
        checkpoint = first_checkpoint(folder, experiment, problem, layout, first)
        load_weights(model, checkpoint.state.weights)

        disclosure = DISCLOSURES.get(experiment.privacy.dp, Disclosure)()
        events, worker = Events(disclosure.event), worker_thread(machine)
        coordinator = Coordinator(
            experiment.data.clients,
            experiment.min_clients,
            limits,
            time.monotonic(),
            boot=secrets.token_hex(8),
            reserved=checkpoint.leases if keep_leases else None,
            begun=checkpoint.state.round > 0,
        )
        driver = Driver(coordinator, events, worker, disclosure.wait)

        def to_store(checkpoint: Checkpoint) -> Checkpoint:
            copied = {name: row.copy() for name, row in run.sample_counts.counts.items()}
            notes = checkpoint.notes | {"statement": statement_of(run)}
            return disclosure.checkpoint(replace(checkpoint, counts=copied, notes=notes))

        record = stack.enter_context(closing(Record(folder, checkpoint, output, driver, to_store)))
        stack.callback(worker.shutdown, cancel_futures=True)
        stack.callback(events.listeners.clear)
        own_data = problem.told or bool(problem.sites)
        absentees = Absentees(experiment.data.clients, own_data, record.log.stored(whole=True))

        def assemble(problem: Problem, model: nn.Module, layout: Layout, first: Weights) -> Run:
            coordinator.upload_slots = max(2, UPLOAD_BUDGET // layout.max_bytes)
            counts = SampleCounts(problem, experiment.data.holdout, record.checkpoint.counts)
            plain = Parts(
                experiment=experiment,
                layout=layout,
                frozen=record.checkpoint.frozen,
                schedule=_schedule(experiment, driver, strategy, counts),
                codec=build_codec(layout, experiment.compression, strategy),
                aggregator=partial(Measured, _aggregator(experiment, strategy)),
                strategy=strategy,
                collect=collect,
                shard_weight=counts.samples.__getitem__,
                bounds=Bounds(_max_weight(limits, problem), math.inf),
            )
            noised, budget = _with_noise(plain, problem, driver, record)
            parts, play = _with_masks(noised, driver, record)
            play = Buffered() if experiment.schedule.buffer else play
            evaluator = Evaluator(experiment, problem, model, layout, machine, device)
            stack.callback(evaluator.close)
            if tuning := problem.task.tuning:
                with folder.writing(base.FILE) as file:
                    files.replace(file, tuning.encode())
            return Run(
                experiment=experiment,
                problem=problem,
                parts=parts,
                play=play,
                driver=driver,
                events=events,
                record=record,
                evaluator=evaluator,
                hints=Hints(experiment, problem, events),
                sample_counts=counts,
                budget=budget,
                disclosure=disclosure,
                absentees=absentees,
                base=BaseOffer.of(
                    tuning, record.checkpoint.frozen, record.checkpoint.state.weights
                ),
                prologue=start_with_schema if problem.with_schema else None,
                epilogue=CompareAlone(layout.moving(first))
                if experiment.schedule.compare_alone
                else None,
            )

        async def start_with_schema(run: Run) -> None:
            """The model's shape follows from the schema, so the run's parts are made again."""
            assert run.problem.with_schema
            problem = run.problem.with_schema(await agree_on_schema(driver, experiment))
            model, layout = _first_model(experiment, problem, strategy, limits, path)
            first = weights_of(model)
            record.checkpoint = first_checkpoint(folder, experiment, problem, layout, first)
            record.journal.notes = record.checkpoint.notes
            vars(run).update(vars(assemble(problem, model, layout, first)))
            await record.journal.write()  # Clients must not meet another schema after a crash.
            driver.welcome_again()

        run = assemble(problem, model, layout, first)
        del first, checkpoint  # or their weights would stay in memory to the end
        events.listeners += [absentees.hear, lambda event: run.hints.hear(event)]
        yield run


def _first_model(
    experiment: Experiment, problem: Problem, strategy: FedAvg, limits: Limits, path: Path
) -> tuple[nn.Module, Layout]:
    model, init = problem.task.initial_model(experiment.schedule.seed), experiment.files.init
    layout = Layout.of(model, experiment.strategy.personal)
    layout = layout.with_extras(strategy.extras(layout.parameter_count))
    if experiment.privacy.dp == "record":
        refuse_coupling(model, bool(problem.task.fit))
    refuse_unsound(experiment, problem, layout, strategy, limits)
    # A resumed run can do without it, unless sites are still to train alone from it.
    if init and (init.exists() or not has_run(path) or experiment.schedule.compare_alone):
        load_saved(model, init)
    return model, layout


def _max_weight(limits: Limits, problem: Problem) -> float:
    """Unless it is set, it leaves room for the weights that the targets call for."""
    is_set = "max_weight" in limits.model_fields_set
    return limits.max_weight if is_set else max(limits.max_weight, 100 * problem.largest_target)


def _schedule(
    experiment: Experiment, driver: Driver, strategy: FedAvg, counts: SampleCounts
) -> Schedule:
    samples = counts.samples.__getitem__
    if strategy.overrides("select"):
        return Selective(experiment, driver, strategy.select, samples)
    if experiment.schedule.select == "loss":
        return Selective(experiment, driver, PowerOfChoice(experiment.schedule.seed), samples)
    return Schedule(experiment, driver)


def _aggregator(experiment: Experiment, strategy: FedAvg) -> Callable[[Plan], Aggregator]:
    name, attack = experiment.aggregation.aggregator, experiment.attack.attack
    rule: Callable[[Plan], Aggregator] = find_part(aggregation.__name__, name, Aggregator)
    if strategy.overrides("aggregate"):
        rule = partial(Hooked, strategy)
    elif name == "mean" and attack != "none":
        rule = Watched
    return partial(Collusion, rule) if attack in COLLUDING else rule


def _with_noise(
    parts: Parts, problem: Problem, driver: Driver, record: Record
) -> tuple[Parts, Budget]:
    """What differential privacy changes."""
    experiment, privacy = parts.experiment, parts.experiment.privacy
    if privacy.dp == "record":
        records = RecordBudget(experiment, record.journal, partial(_site_name, problem, driver))
        return replace(parts, collect=records.collect), records
    budget: PrivacyBudget
    if privacy.dp == "central":
        budget = CentralBudget(experiment, record.journal)
        mean: Callable[[Plan], Aggregator] = partial(NoisedMean, budget.noise_multiplier)
        if privacy.dp_clip_quantile:
            mean = partial(AdaptiveMean, budget.noise_multiplier, record.journal)
        parts = replace(parts, schedule=Poisson(experiment, driver), aggregator=mean)
    elif privacy.dp == "local":
        budget = LocalBudget(experiment, record.journal)
    else:
        return parts, Budget()
    deviation = budget.noise_multiplier * privacy.dp_clip
    return replace(
        parts,
        collect=budget.collect,
        shard_weight=lambda shard: 1,  # A count, too, tells of the data.
        # Noise piles up in the weights through no client's fault, so judge only the change.
        bounds=Bounds(math.inf, parts.bounds.weight + 9 * deviation),
        request=pb.TrainRequest(noise_multiplier=budget.noise_multiplier),
    ), budget


def _site_name(problem: Problem, driver: Driver, shard: int) -> str:
    client = driver.coordinator.ready.get(shard) if problem.told else None
    name = client.name if client else problem.sites[shard] if problem.sites else ""
    return f"{name} (shard {shard})" if name else f"Shard {shard}"


def _with_masks(parts: Parts, driver: Driver, record: Record) -> tuple[Parts, Play]:
    """What secure aggregation changes."""
    experiment = parts.experiment
    if not experiment.privacy.secure_aggregation:
        return parts, run_round
    sums = UnmaskedSums(record.journal, parts.layout, record.checkpoint.state)
    return replace(
        parts,
        schedule=SameOrDisjoint(experiment, driver, sums),
        codec=Masks(parts.layout, experiment.compression, parts.strategy),
        aggregator=MaskedMean,
        collect=Masked(parts.collect, sums),
    ), secure_round
