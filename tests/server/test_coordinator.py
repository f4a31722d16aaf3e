"""The coordinator, on a clock that the tests turn by hand."""

import itertools
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.common.errors import BadReplyError
from fedloom.common.settings import ServerLimits
from fedloom.server.coordination.coordinator import (
    ClientPhase,
    ConnectedClient,
    Coordinator,
    PendingMessage,
)


def coordinator(shards=3, needed=2, reserved=None, slots=4, private=False, **limits):
    options = {"upload_slots": slots, "reserved": reserved, "begun": bool(reserved)}
    options["has_private_data"] = private
    return Coordinator(shards, needed, ServerLimits(**limits), 0, boot="a", **options)


def join(c, lease, now=0, ready=True, **hello):
    client = ConnectedClient(lease, lease, **hello)
    c.join(client, now)
    if ready:
        c.loaded(client, now)
    return client


def answer(c, client, now):
    assert c.offer(client, client.exchange.id, None, now) and c.uploaded(client)
    c.settle(client, None, now)


def told(c, verb):
    return [a.client for a in c.actions if isinstance(a, PendingMessage) and a.verb == verb]


def test_extra_clients_stand_by_and_take_a_freed_shard_in_turn():
    c = coordinator(2)
    clients = [join(c, lease) for lease in "abcd"]
    assert [client.shard for client in clients] == [0, 1, None, None]
    c.leave(clients[0], "killed", 1)
    assert [client.shard for client in clients[1:]] == [1, 0, None]


def test_a_live_shard_goes_only_to_its_own_lease():
    c = coordinator()
    older = [join(c, lease) for lease in "ab"][1]
    assert join(c, "stranger", wanted=1).shard == 2
    newer = join(c, "b")
    assert (newer.shard, told(c, "drop")) == (1, [older])
    c.leave(older, "its half-open stream ends at last", 5)
    assert c.ready[1] is newer


def test_after_a_restart_shards_are_kept_for_their_clients_until_join_timeout():
    c = coordinator(2, reserved={"a": 0, "b": 1})
    newcomer = join(c, "new")
    assert (join(c, "b").shard, newcomer.shard) == (1, None)
    c.tick(29)
    assert newcomer.shard is None
    c.tick(30)
    assert newcomer.shard == 0


def test_a_restarted_client_claims_its_shard_though_it_is_reserved_but_never_a_live_one():
    c = coordinator(4, reserved={"a": 0, "b": 1, "c": 2})
    assert join(c, "b").shard == 1
    assert join(c, "c restarted", claims=(1, 99, 2, 0)).shard == 2
    assert join(c, "late", claims=(2,)).shard == 3
    assert join(c, "a").shard == 0


def test_several_exchanges_are_open_at_once_and_each_ends_on_its_own():
    c = coordinator(4, slots=1, round_timeout=60)
    a, b, slow, d = (join(c, lease) for lease in "abcd")
    first, second = c.open(1, [0, 2], 0), c.open(2, [1, 3], 30)
    assert not c.offer(b, first.id, None, 31)
    answer(c, a, 31), answer(c, b, 32)
    third = c.open(3, [0], 40)
    c.tick(60)
    assert (first.answered, first.missing, told(c, "cancel")) == ([0], {2: "late"}, [slow])
    assert list(c.exchanges.values()) == [second, third]
    answer(c, a, 61), c.leave(d, "killed", 62)
    assert (second.answered, second.missing, third.answered) == ([1], {3: "left"}, [0])
    assert not c.exchanges


def test_training_starts_at_once_when_all_shards_are_ready():
    c = coordinator()
    join(c, "a"), join(c, "b")
    assert not c.can_start(1)
    assert "2 of 3 connected" in c.waiting_for().text
    join(c, "c")
    assert c.can_start(1)


def test_a_client_that_is_loading_holds_back_the_start_while_it_progresses():
    c = coordinator()
    join(c, "a"), join(c, "b")
    c.progress(join(c, "slow", ready=False), 0.5, 25)
    assert not c.can_start(54)
    assert c.can_start(55)


def test_wait_for_all_waits_and_before_round_one_without_limit():
    c = coordinator(wait_for_all=True)
    join(c, "a"), join(c, "b")
    assert not c.can_start(1e6) and not c.should_give_up(1e6)


def test_wait_for_all_applies_only_until_the_first_round():
    c = coordinator(wait_for_all=True)
    clients = [join(c, lease) for lease in "abc"]
    assert c.can_start(0)
    c.open(1, [0, 1, 2], 0)
    c.leave(clients[0], "killed", 1), c.leave(clients[1], "killed", 1)
    assert not c.can_start(2)
    join(c, "d", 10)
    assert not c.can_start(39) and c.can_start(40)


def test_a_run_on_private_data_waits_for_every_site_and_says_how_to_start_without_one():
    c = coordinator(private=True)
    join(c, "north"), join(c, "south")
    assert not c.can_start(1e6) and not c.should_give_up(1e6)
    wait = c.waiting_for()
    assert "Ready: north, south. Missing: 1 client" in wait.advice
    assert "Enter" not in wait.advice and "--no-wait-for-all" in wait.advice
    assert "north" not in wait.text_for_clients
    assert c.start_now() and c.can_start(1e6)


def test_a_request_to_start_waits_only_for_the_clients_that_had_joined():
    c = coordinator(6, wait_for_all=True)
    first = join(c, "ann", ready=False)
    assert c.request_start() == "too few"
    second, third, lost = (join(c, name, ready=False) for name in ("bo", "cy", "dee"))
    assert c.request_start() == "after loading"
    c.loaded(first, 1), c.loaded(second, 1), c.leave(lost, "killed", 1)
    assert not c.can_start(1) and not c.waiting_for().advice
    join(c, "eve", 2, ready=False), c.loaded(third, 2)
    assert c.can_start(2)

    c.open(1, [2], 2)
    assert c.waiting_for().text == "1 update in round 1 from cy (shard 2)"
    assert c.waiting_for().text_for_clients == "1 update in round 1 (shard 2)"
    c.step_noun = "iteration"
    assert c.waiting_for().text == "1 update in iteration 1 from cy (shard 2)"


def test_a_second_request_to_start_does_not_wait_for_a_slow_client():
    c = coordinator(4, wait_for_all=True)
    join(c, "ann"), join(c, "bo"), join(c, "cy", ready=False)
    assert c.request_start() == "after loading" and not c.can_start(1)
    assert c.request_start() == "now" and c.can_start(1)


def test_a_second_request_to_start_is_refused_if_too_few_clients_are_left():
    c = coordinator(4, wait_for_all=True)
    join(c, "ann")
    lost = join(c, "bo", ready=False)
    assert c.request_start() == "after loading"
    c.leave(lost, "killed", 1)
    assert c.request_start() == "too few"
    join(c, "cy", 2)
    assert not c.can_start(2) and c.request_start() == "now"


def test_a_client_that_only_helps_with_masks_is_not_credited_with_an_update():
    c = coordinator(1, 1)
    south = join(c, "south")
    c.open(1, [0], 0), answer(c, south, 1), c.leave(south, "killed", 2)
    east = join(c, "east", 3)
    for noun in "key", "share", "score":  # A validation sum under secure aggregation.
        c.open(1, [0], 4, noun), answer(c, east, 4)
    assert c.replaced_contributors([0]) == [(0, "south")]


def test_a_site_that_leaves_after_the_schema_is_awaited_by_name():
    c = coordinator(private=True)
    clients = [join(c, lease) for lease in ("north", "south", "west")]
    c.open(0, [0, 1, 2], 0)
    for client in clients:
        answer(c, client, 1)
    c.welcome_again(1)
    c.loaded(clients[0], 2), c.loaded(clients[1], 2), c.leave(clients[2], "killed", 2)
    assert not c.can_start(100) and "Missing: west." in c.waiting_for().advice


def test_a_run_on_private_data_can_be_told_not_to_wait():
    c = coordinator(private=True, wait_for_all=False)
    join(c, "a"), join(c, "b")
    assert not c.can_start(29) and c.can_start(30)


def test_a_resumed_run_on_private_data_waits_only_for_the_sites_that_it_still_had():
    c = coordinator(4, reserved={"a": 0, "b": 1, "c": 2}, private=True)
    join(c, "a"), join(c, "b")
    assert not c.can_start(100)
    join(c, "c", 101)
    assert c.can_start(101)


def test_a_resumed_run_goes_on_as_soon_as_its_clients_are_back():
    c = coordinator(10, reserved={"a": 0, "b": 1, "c": 2})
    join(c, "a"), join(c, "b")
    assert not c.can_start(1)
    join(c, "c")
    assert c.can_start(1)


def test_with_every_client_dead_it_says_so_and_gives_up_after_wait_timeout():
    c = coordinator(2)
    clients = [join(c, lease) for lease in "ab"]
    assert c.can_start(0)
    exchange = c.open(1, [0, 1], 100)
    for client in clients:
        c.leave(client, "killed", 100)
    assert (exchange.pending, exchange.missing) == ({}, {0: "left", 1: "left"})
    assert not c.can_start(100)
    wait = c.waiting_for()
    assert "stopping after 10 min" in wait.text
    assert wait.fields == {"connected": 0, "ready": 0, "needed": 2}
    assert not c.should_give_up(699) and c.should_give_up(700)


def test_an_hour_of_progress_counts_and_five_silent_minutes_do_not():
    c = coordinator(2)
    slow, hung = (join(c, lease) for lease in "ab")
    exchange = c.open(1, [0, 1], 0)
    for now in range(0, 3600, 100):
        c.progress(slow, now / 3600, now)
        c.tick(now)
        assert c.is_present(hung) == (now < 300)
    answer(c, slow, 3600)
    assert (exchange.answered, exchange.missing) == ([0], {1: "late"})


def test_time_in_the_upload_queue_is_no_stall():
    c = coordinator(2, slots=1)
    first, second = (join(c, lease) for lease in "ab")
    exchange = c.open(1, [0, 1], 0)
    c.offer(first, exchange.id, None, 0), c.offer(second, exchange.id, None, 0)
    for now in range(0, 1000, 100):
        c.progress(first, 0, now)
        c.tick(now)
    assert told(c, "proceed") == [first]
    c.uploaded(first), c.settle(first, None, 1000), c.tick(1299)
    assert second.state is ClientPhase.UPLOADING
    c.tick(1300)
    assert exchange.missing == {1: "late"}


def test_round_timeout_cancels_the_slow_and_keeps_them_for_the_next_round():
    c = coordinator(2, round_timeout=60)
    quick, slow = (join(c, lease) for lease in "ab")
    first = c.open(1, [0, 1], 0)
    answer(c, quick, 1), c.progress(slow, 0.9, 59), c.tick(60)
    assert (first.missing, told(c, "cancel")) == ({1: "late"}, [slow])
    second = c.open(2, [0, 1], 61)
    assert not c.offer(slow, first.id, None, 62)
    answer(c, slow, 63)
    assert second.answered == [1]


def test_an_update_that_arrived_whole_counts_though_its_client_dies():
    c = coordinator(1, 1)
    client = join(c, "a")
    exchange = c.open(1, [0], 0)
    c.offer(client, exchange.id, None, 0), c.uploaded(client), c.leave(client, "killed", 0)
    assert exchange.pending
    c.settle(client, None, 0)
    assert exchange.answered == [0]


class World:
    """A server's loop and its clients, who learn only what the coordinator's actions tell them."""

    ROUNDS = 4

    def __init__(self, rng):
        self.rng, self.now, self.rounds = rng, 0, 0
        self.shards = rng.randint(1, 5)
        self.needed = rng.randint(1, self.shards)
        self.limits = ServerLimits(stall_timeout=50, round_timeout=rng.choice([None, 80]))
        self.names, self.saved, self.ids = map(str, itertools.count()), {}, set()
        self.streams, self.sent, self.added = [], [], Counter()
        self.restart()

    def restart(self):
        options = {"reserved": self.saved, "begun": self.rounds > 0, "upload_slots": 2}
        self.c = Coordinator(
            self.shards, self.needed, self.limits, self.now, boot=next(self.names), **options
        )
        self.holders, self.asked, self.granted, self.checking = {}, {}, set(), []
        self.live, self.exchange = [], None

    def connect(self, lease=None, wanted=None):
        claims = tuple(self.rng.sample(range(6), self.rng.randrange(3)))
        client = ConnectedClient(lease or next(self.names), "c", wanted=wanted, claims=claims)
        self.streams.append(client), self.live.append(client)
        self.c.join(client, self.now)

    def advance(self, client):
        """The next thing that a healthy client, or the server's checker, would do."""
        if client in self.checking:
            self.checking.remove(client)
            self.added[self.exchange.id, client.shard] += 1
            self.c.settle(client, None, self.now)
        elif client in self.granted:
            self.granted.remove(client)
            if self.c.uploaded(client):
                self.checking.append(client)
        elif client in self.asked:
            self.sent.append((client, self.asked.pop(client)))
            self.c.offer(*self.sent[-1], None, self.now)
        else:
            self.c.loaded(client, self.now)

    def disturb(self):
        rng, c = self.rng, self.c
        anyone = rng.choice(self.streams) if self.streams else None
        kinds = ["join", "advance", "die", "redial", "delay", "repeat", "refuse", "restart"]
        match rng.choices(kinds, [4, 30, 2, 2, 3, 3, 1, 0.5])[0]:
            case "join":
                self.connect(wanted=rng.choice([None, 0, 1, 99]))
            case "advance" if busy := self.live + self.checking:
                self.advance(rng.choice(busy))
            case "die" if anyone:
                c.leave(anyone, "killed", self.now)
            case "redial" if anyone:
                self.connect(anyone.lease, anyone.shard)
            case "delay":
                self.now += rng.choice([1, 10, 45])
            case "repeat" if self.sent:
                c.offer(*rng.choice(self.sent), None, self.now)
            case "refuse" if self.checking:
                c.settle(self.checking.pop(), BadReplyError("not finite"), self.now)
            case "restart":
                self.restart()

    def serve(self):
        c = self.c
        c.tick(self.now)
        self.deliver()
        if self.exchange and not self.exchange.pending:
            done, self.exchange = self.exchange, None
            assert sorted([*done.answered, *done.missing]) == self.sampled
            assert sorted(done.answered) == [s for s in self.sampled if self.added[done.id, s]]
            if len(done.answered) >= self.needed:
                self.rounds += 1
                self.saved = c.leases.reserved | c.leases.held
        if not self.exchange and self.rounds < self.ROUNDS and c.can_start(self.now):
            size = self.rng.randint(self.needed, len(c.ready))
            self.sampled = sorted(self.rng.sample(sorted(c.ready), size))
            self.exchange = c.open(self.rounds + 1, self.sampled, self.now)
            assert self.exchange.id not in self.ids
            self.ids.add(self.exchange.id)
        self.deliver()

    def deliver(self):
        for action in [a for a in self.c.actions if isinstance(a, PendingMessage)]:
            client = action.client
            if action.verb == "welcome":
                assert client.shard in set(range(self.shards)) - set(self.holders.values())
                self.holders[client] = client.shard
            elif action.verb == "ask":
                self.asked[client] = action.exchange
            elif action.verb == "proceed":
                self.granted.add(client)
            else:
                self.asked.pop(client, None), self.granted.discard(client)
            if action.verb == "drop":
                self.holders.pop(client, None), self.live.remove(client)
        self.c.actions.clear()
        assert len(self.granted) + len(self.checking) <= 2
        assert max(self.added.values(), default=0) <= 1


@settings(max_examples=3000)
@given(st.integers(0, 2**32))
def test_any_schedule_ends_counts_no_update_twice_and_shares_no_shard(seed):
    world = World(random.Random(seed))
    for _ in range(150):
        world.disturb()
        world.serve()
    for _ in range(100):  # Once the disturbance stops, the run must end.
        if len(world.live) < world.needed:
            world.connect()
        world.serve()
        for client in world.live + world.checking:
            world.advance(client)
            world.deliver()
        world.now += 5
        if world.rounds == World.ROUNDS:
            break
    assert world.rounds == World.ROUNDS
