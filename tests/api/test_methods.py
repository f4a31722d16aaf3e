"""The hooks, the attacks, personal models and the clock, against plain loops."""

import copy
import csv
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedloom
from fedloom.common import seeds
from fedloom.common.strategies.fedavg import ClientInfo
from fedloom.server.coordination.schedule import PowerOfChoice
from support import events
from support.own import X, Y, bits, net, simulate, sites

LR = 0.5
WHOLE = {"batch_size": 64, "lr": LR, "momentum": 0, "shuffle": False}  # one step an epoch
SHARDS = list(zip(X.split(40), Y.split(40), strict=True))


@pytest.fixture
def start():
    torch.manual_seed(1)
    return net()


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def at(model, values):
    model = copy.deepcopy(model)
    nn.utils.vector_to_parameters(values.clone(), model.parameters())
    return model


def stepped(model, x, y, steps=1, term=lambda model: 0):
    model = copy.deepcopy(model)
    for _ in range(steps):
        model.zero_grad()
        (functional.cross_entropy(model(x), y) + term(model)).backward()
        torch.optim.SGD(model.parameters(), LR).step()
    return model


def mean(models):
    return at(models[0], torch.stack([*map(vector, models)]).mean(0))


def distance_to(other, mu):
    return lambda m: (
        mu / 2 * (nn.utils.parameters_to_vector(m.parameters()) - vector(other)).square().sum()
    )


def assert_same(model, other):
    torch.testing.assert_close(vector(model), vector(other), atol=1e-5, rtol=0)


def test_a_penalty_on_the_distance_to_the_global_model_is_fedprox(start):
    class Pulled(fedloom.FedAvg):
        def penalty(self, model, batch, local):
            return distance_to(local.global_model, 0.3)(model)

    own = simulate(start, strategy=Pulled(), local_epochs=3, **WHOLE)
    built_in = simulate(start, strategy="fedprox", mu=0.3, local_epochs=3, **WHOLE)
    assert_same(own.model, built_in.model)
    assert own.history[1]["train_loss"] == pytest.approx(built_in.history[1]["train_loss"])


def test_moon_is_the_papers_loss(start):
    def contrast(x, overall, previous):
        def term(model):
            a, b = (
                functional.cosine_similarity(model[:2](x), m[:2](x).detach())
                for m in (overall, previous)
            )
            return (
                -2
                * torch.log(torch.exp(a / 0.5) / (torch.exp(a / 0.5) + torch.exp(b / 0.5))).mean()
            )

        return term

    first = [stepped(start, x, y, 2) for x, y in SHARDS]
    overall = mean(first)
    second = [
        stepped(overall, x, y, 2, contrast(x, overall, own))
        for (x, y), own in zip(SHARDS, first, strict=True)
    ]
    assert_same(simulate(start, strategy="moon", mu=2, local_epochs=2, **WHOLE).model, mean(second))


def test_aggregate_sees_each_update_and_may_keep_state(start):
    class Last(fedloom.FedAvg):
        def aggregate(self, state, updates):
            assert [(each.client, each.samples) for each in updates] == [(0, 40), (1, 40), (2, 40)]
            turn = state.get("turn", torch.tensor(0))
            return updates[turn].delta, {"turn": turn + 1}

    simulate(start, strategy=Last(), rounds=1, out="run", **WHOLE)
    result = simulate(start, strategy=Last(), out="run", **WHOLE)
    assert_same(result.model, stepped(stepped(start, *SHARDS[0]), *SHARDS[1]))


@pytest.mark.parametrize("settings", [{}, {"secure_aggregation": True}])
def test_a_strategys_own_metric_is_recorded_also_after_a_resume(start, settings):
    class Measured(fedloom.FedAvg):
        def step(self, state, average):
            return average.delta, {"step_norm": average.delta.norm()}

        def round_metrics(self, state):
            return {"step_norm": state["step_norm"]}

    models = [start]
    for rounds in 1, 2:
        result = simulate(start, strategy=Measured(), rounds=rounds, out="run", **settings)
        models.append(result.model)
    lengths = torch.stack([*map(vector, models)]).diff(dim=0).norm(dim=1)
    recorded = [row["train_step_norm"] for row in result.history[1:]]
    assert recorded == pytest.approx(lengths.tolist(), rel=1e-4)


def test_select_knows_each_clients_past_also_after_a_resume():
    seen = []

    class LeastOften(fedloom.FedAvg):
        def select(self, round, clients):
            seen.append(clients)
            return sorted(clients, key=lambda each: each.updates)[:2]

    for rounds in 1, 3:
        result = simulate(strategy=LeastOften(), rounds=rounds, out="run")
    assert [each["shards"] for each in events("run", "round")] == [[], [0, 1], [0, 2], [1, 2]]
    assert [(each.updates, each.last_round) for each in seen[2]] == [(2, 2), (1, 1), (1, 2)]
    assert seen[1][2].loss is None
    assert (seen[1][0].loss + seen[1][1].loss) / 2 == pytest.approx(result.history[1]["train_loss"])


def test_power_of_choice_takes_the_worse_of_two_candidates_drawn_by_size():
    """The first is a candidate in 1/4 + 1/4 * 1/3 + 1/2 * 1/2 = 7/12 of the draws, and wins."""
    clients = [ClientInfo(n, size, n == 0, 1, 1, 3.0 - n) for n, size in enumerate((10, 10, 20))]
    winners = [PowerOfChoice(0)(number, clients)[0].client for number in range(3000)]
    assert winners.count(0) / 3000 == pytest.approx(7 / 12, abs=0.03) and 2 not in winners


def strategy(**hooks):
    return type("Odd", (fedloom.FedAvg,), hooks)()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"strategy": strategy(aggregate=lambda *_: [1])}, "should return a vector of 83"),
        ({"strategy": strategy(select=lambda *_: [7, 0])}, "client 7, which it was not given"),
        ({"strategy": strategy(select=lambda *_: None)}, "should return some of its clients"),
        ({"strategy": strategy(select=lambda *_: [0])}, "min_clients is 2"),
        ({"strategy": strategy(aggregate=print), "secure_aggregation": True}, "only a sum"),
        ({"strategy": strategy(aggregate=print), "update_memory": 1e-6}, "holds up to 3 updates"),
        ({"strategy": strategy(penalty=print), "fit": print}, "fedloom's own loop"),
        (
            {"strategy": strategy(round_metrics=print), "dp": "central", "dp_epsilon": 8},
            "hides all training metrics",
        ),
        ({"personal": "head.*"}, "matches no tensor .* 2.weight, 2.bias"),
        ({"personal": "*"}, "nothing to train together"),
        ({"strategy": "moon", "model": lambda: nn.Linear(6, 3)}, "a trained layer before"),
    ],
)
def test_a_method_that_cannot_work_is_refused(settings, reason):
    with pytest.raises(fedloom.InputError, match=reason):
        simulate(**settings)


@pytest.mark.parametrize(
    ("hook", "body", "reason"),
    [
        ("select", lambda round, clients: [c.client > 0 for c in clients], "no mask"),
        ("penalty", lambda model, batch, local: model[0].weight.sum().item(), "no gradient"),
        ("penalty", lambda model, batch, local: model[0].weight.data.sum(), "no gradient"),
        ("penalty", lambda model, batch, local: model(batch[0]).sum(1), "one number"),
        ("step", lambda state, average: average.delta, "a pair"),
        ("round_metrics", lambda state: 0.5, "a dict of numbers"),
        ("round_metrics", lambda state: {"loss": 0.5}, "another name"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(hook, body, reason):
    with pytest.raises(fedloom.InputError, match=f"{hook}.*{reason}"):
        simulate(strategy=type("Slip", (fedloom.FedAvg,), {hook: staticmethod(body)})())


def test_a_misspelt_hook_is_not_passed_over(tmp_path):
    (file := tmp_path / "slip.py").write_text(
        "import fedloom\nclass Slip(fedloom.FedAvg):\n    def agregate(self, s, u): pass"
    )
    with pytest.raises(fedloom.InputError, match="Did you mean aggregate"):
        simulate(strategy=f"{file}:Slip")


def test_the_plain_mean_pays_no_memory():
    assert simulate(update_memory=1e-9, rounds=1).history[-1]["participants"] == 3


def test_the_attacks_of_one_client(start):
    honest = [stepped(start, x, y) for x, y in SHARDS]
    one = WHOLE | {"rounds": 1}
    flipped = at(start, vector(start) - 4 * (vector(honest[0]) - vector(start)))
    result = simulate(start, attack="sign-flip", attack_scale=4, **one)
    assert_same(result.model, mean([flipped, *honest[1:]]))

    mislabelled = stepped(start, SHARDS[0][0], 2 - SHARDS[0][1])
    assert_same(simulate(start, attack="label-flip", **one).model, mean([mislabelled, *honest[1:]]))

    noisy = simulate(start, attack="noise", attack_scale=30, **one).model
    assert (vector(noisy) - vector(start)).std() == pytest.approx(30 / 3, rel=0.25)


def test_a_server_optimiser_steps_by_the_median(start):
    deltas = torch.stack([vector(stepped(start, x, y)) for x, y in SHARDS]) - vector(start)
    result = simulate(
        start, aggregator="median", strategy="fedavgm", server_lr=3, rounds=1, **WHOLE
    )
    assert_same(result.model, at(start, vector(start) + 3 * deltas.median(0).values))


# Copies of one row are on both sides only if the holdout is chosen by position.
BY_POSITION = {"defaults_version": 1}


def twice(x=X[:3], y=Y[:3]):
    """Each site is one row many times, so it is known what it trains on and what it holds out."""
    rows = [(a.expand(10, -1), b.expand(10)) for a, b in zip(x, y, strict=True)]
    return rows, [torch.utils.data.TensorDataset(*row) for row in rows]


def test_a_personal_head_stays_with_its_client_and_is_what_it_is_scored_with(start):
    (rows, train), own = twice(), [start] * 3
    for _ in range(2):
        own = [stepped(model, *row) for model, row in zip(own, rows, strict=True)]
        body = mean(own)[0]
        own = [nn.Sequential(body, *model[1:]) for model in own]
    simulate(start, train, personal="2", rounds=1, out="run", **WHOLE, **BY_POSITION)
    result = simulate(start, train, personal="2", out="run", **WHOLE, **BY_POSITION)
    for client, model in enumerate(own):
        assert_same(result.model_of(client), model)
    assert_same(result.model[2], start[2])

    last, losses = (
        result.history[-1],
        [functional.cross_entropy(m(x), y).item() for m, (x, y) in zip(own, rows, strict=True)],
    )
    assert last["holdout_loss"] == pytest.approx(sum(losses) / 3, abs=1e-5)
    assert "test_loss" not in last
    alone = [functional.cross_entropy(stepped(start, x, y, 2)(x), y).item() for x, y in rows]
    assert [site["loss_alone"] for site in result.sites] == pytest.approx(alone, abs=1e-5)
    assert [site["loss_together"] for site in result.sites] == pytest.approx(losses, abs=1e-5)


def test_fedbn_keeps_statistics_apart_also_with_fit_and_masks():
    def model():
        return nn.Sequential(nn.BatchNorm1d(6, momentum=1), nn.Linear(6, 3))

    def fit(model, data, local):
        x, y = next(iter(torch.utils.data.DataLoader(data, 64)))
        functional.cross_entropy(model(x), y).backward()
        torch.optim.SGD(model.parameters(), LR).step()

    shifted = sites(X + 10 * torch.arange(3).repeat_interleave(40)[:, None])
    result = simulate(model, shifted, personal="0.*", fit=fit, secure_aggregation=True)
    means = [result.model_of(client)[0].running_mean.mean().item() for client in range(3)]
    assert means == pytest.approx([0, 10, 20], abs=0.3) and not result.model[0].running_mean.any()


def test_ditto_trains_a_second_model_that_is_drawn_to_the_global_one(start):
    (rows, train), overall, own = twice(), start, [start] * 3
    for _ in range(2):
        term = distance_to(overall, 0.4)
        own = [stepped(model, *row, 2, term) for model, row in zip(own, rows, strict=True)]
        overall = mean([stepped(overall, *row, 2) for row in rows])
    result = simulate(
        start, train, strategy="ditto", mu=0.4, local_epochs=2, report=True, **WHOLE, **BY_POSITION
    )
    assert_same(result.model, overall)
    for client, model in enumerate(own):
        assert_same(result.model_of(client), model)
    assert "accuracy alone (%)" in (result.folder / "report.html").read_text()


def slowness(spread):
    return [math.exp(spread * seeds.generator(42, "slowness", 0, n).randn()) for n in range(3)]


def test_without_a_buffer_a_round_takes_as_long_as_its_slowest_client():
    timed = simulate(speed_spread=1)
    assert [row["clock"] for row in timed.history[1:]] == pytest.approx(
        [max(slowness(1)) * n for n in (1, 2)]
    )
    assert bits(timed) == bits(simulate())
    with (timed.folder / "metrics.csv").open() as file:
        assert "clock" in csv.DictReader(file).fieldnames


def test_a_buffered_simulation_is_an_event_loop_also_through_a_resume(start):
    model, now, under_way, clocks = start, 0, {}, []
    for number in range(6):
        for client in {0, 1, 2} - under_way.keys():
            delta = vector(stepped(model, *SHARDS[client])) - vector(model)
            under_way[client] = now + slowness(0.7)[client], number, delta
        total = 0
        for _ in range(2):
            now, began, delta = under_way.pop(min(under_way, key=lambda c: under_way[c][0]))
            total += delta / math.sqrt(1 + number - began) / 2
        model = at(model, vector(model) + total)
        clocks.append(now)

    settings = WHOLE | {"buffer": 2, "speed_spread": 0.7}
    whole = simulate(start, rounds=6, **settings)
    assert_same(whole.model, model)
    assert [row["clock"] for row in whole.history[1:]] == pytest.approx(clocks)
    assert max(row["staleness"] for row in whole.history[1:]) > 0
    for rounds in 1, 3, 6:
        in_parts = simulate(start, rounds=rounds, out="run", **settings)
    assert bits(in_parts) == bits(whole)
