"""Real sites with private tables: what leaves them, what they say of it, and their invites."""

import json
import re

import pytest

from fedloom.common.messages import decode_settings
from fedloom.common.statement.sent_items import RunFacts, sent_items
from fedloom.common.tasks.spec import TaskSpec
from fedloom.common.updates.weights import decode
from fedloom.proto import federation_pb2 as pb
from support import free_port, metrics
from support.proxy import Proxy, filled
from support.tables import clinics, patients, save

SERVER = "server --target ill --solver sgd --clients 3 --wait-for-all --no-dashboard --out run"


def announced_items(proxy):
    """Return what the statement lists for the last welcome that passed through a proxy."""
    *_, welcome = (m.welcome for m in proxy.down if m.HasField("welcome"))
    facts = RunFacts(
        schema=TaskSpec.decode(welcome.task_spec).schema,
        has_given_schema=welcome.has_given_schema,
        has_test_set=welcome.has_test_set,
        skips_comparison=welcome.skips_comparison,
    )
    return sent_items(decode_settings(welcome.settings), facts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("", {"ready.samples", "reply.train.loss"}),
        ("--secure-aggregation", {"ready.samples"}),
        ("--dp record --dp-epsilon 3", {"ready.samples"}),
        ("--dp record --dp-epsilon 3 --secure-aggregation", {"ready.samples"}),
        ("--dp local --dp-epsilon 3", set()),
        ("--dp central --dp-epsilon 3", set()),
    ],
)
def test_a_proxy_finds_only_what_the_statement_lists(fedloom, tmp_path, flags, told):
    clinics(tmp_path / "sites"), save(tmp_path / "public.csv", patients(60, 9))
    port, env = free_port(), {"XDG_STATE_HOME": str(tmp_path / "state")}
    flags += " --test-data public.csv" * ("--dp" in flags)
    server = fedloom.start(f"{SERVER} --rounds 2 --compare-alone --port {port} {flags}")
    proxy = Proxy(port)
    try:
        site = fedloom.start(
            f"client 127.0.0.1:{proxy.port} --local-data sites/a.csv --out a", env=env
        )
        for name in "bc":
            fedloom.start(f"client 127.0.0.1:{port} --local-data sites/{name}.csv", env=env)
        server.wait(), site.wait()
    finally:
        proxy.server.stop(0)

    text = (tmp_path / "a/privacy.txt").read_text()
    leaves = re.search(r"What leaves a site\n(.*?)\n\n", text, re.S)[1].splitlines()
    items = announced_items(proxy)
    assert [f"- {item.description}" for item in items] == leaves
    before_any_update = site.output.partition("Round 1")[0]
    assert all(line[2:] in before_any_update for line in leaves)

    messages = [pb.ClientMessage.FromString(each) for each in proxy.up]
    allowed = [field for item in items for field in item.fields.split()]
    found = [(path, value) for message in messages for path, value in filled(message)]
    found = {path for path, value in found if not (path.endswith(".samples") and value == 1)}
    assert not {
        path for path in found if not f"{path}.".startswith(tuple(f"{a}." for a in allowed))
    }
    assert found & {"ready.samples", "reply.train.loss"} == told
    tensors = {"vector"} if "secure" in flags else {"output.weight", "output.bias"}
    uploads = [decode(message.chunk.data) for message in messages if message.HasField("chunk")]
    # The sums are for the schema, each round's validation, and the diagnostics. DP allows none.
    sums = [] if "--dp" in flags else [{"vector"}]
    assert [set(upload) for upload in uploads] == [*sums, tensors, *sums, tensors, *sums, *sums]
    assert ("masked." in leaves[0]) == ("secure" in flags)
    assert ("The server, which sees each update" in text) == (
        not re.search("record|local|sec", flags)
    )
    if "record" in flags:
        assert re.search(r"record in this run, by the ledger: epsilon at most (2\.99|3\.000)", text)


@pytest.mark.slow
def test_named_sites_hold_their_terms_through_kills_and_a_revocation(fedloom, tmp_path):
    clinics(tmp_path / "sites"), save(tmp_path / "public.csv", patients(60, 9))
    port, env = free_port(), {"FEDLOOM_STATE_DIR": str(tmp_path / "state")}
    command = f"{SERVER} --port {port} --named-only --rounds 12 --round-pause 0.7 --join-timeout 3"
    command += " --no-wait-for-all --test-data public.csv --dp record --dp-noise-multiplier 4"
    server = fedloom.start(command, env=env)
    server.expect("fedloom invite add NAME")

    def site(name):
        own = f"--local-data sites/{name}.csv --dp-ledger {name}.json --out {name}"
        return fedloom.start(f"{lines[name]} {own} --require dp --dp-budget 20")

    said = {name: fedloom.start(f"invite add {name}", env=env).wait() for name in "abc"}
    lines = {name: re.search(r"fedloom (client \S+)", text)[1] for name, text in said.items()}
    a, b, c = map(site, "abc")
    for each in a, b, c:
        each.expect("trained in")
    a.kill(), server.kill()
    server, a = fedloom.start(command, env=env), site("a")
    a.expect("trained in"), server.expect(r"c \(pid .* vouched for\) joined")
    fedloom.start("invite revoke c", env=env).wait()
    assert "invite is revoked" in c.wait(1)
    server.wait(), a.wait(), b.wait()
    text = (tmp_path / "c/privacy.txt").read_text()
    assert "invite is revoked" in text and "Each record in this run" in text

    listing = fedloom.start("invite list", env=env).wait()
    assert re.search(r"a +valid .* \d\d:\d\d +\S+ \d\d:\d\d", listing) and "revoked" in listing
    assert not (tmp_path / "run/invite").exists()
    ledger = json.loads((tmp_path / "b.json").read_text())
    assert ledger["records"][0]["steps"] >= 4 * b.output.count("trained in") > 0
    assert float(metrics(tmp_path / "run")[-1]["epsilon"]) >= ledger["record_epsilon"]


@pytest.mark.slow
def test_the_same_data_joining_twice_is_warned_of(fedloom, tmp_path):
    clinics(tmp_path / "sites")
    save(tmp_path / "copy.csv", {name: cells[::-1] for name, cells in patients(90, 0).items()})
    server = fedloom.start(f"{SERVER} --rounds 1 --port {(port := free_port())}")
    for name, file in ("a", "sites/a"), ("b", "sites/b"), ("twin", "copy"):
        fedloom.start(f"client 127.0.0.1:{port} --local-data {file}.csv --name {name}")
    [pair] = re.findall(r"Warning: (\w+) \(.*\) has the same data as (\w+)", server.wait())
    assert set(pair) == {"a", "twin"}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("client --require dp", "needs dp_budget"),
        ("client --require masks", "should be dp or secure-aggregation"),
        ("run --named-only", "Use `fedloom server`"),
        ("server --named-only --insecure", "Leave one out"),
        ("simulate --dp record --dp-epsilon 1 --dp-clip-quantile 0.5", "Use central"),
        ("invite add", "with the site's name"),
        ("invite revoke nobody", "has no invite for nobody"),
    ],
)
def test_what_cannot_work_is_refused(fedloom, command, words):
    assert words in fedloom.start(command).wait(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("", "The fit's sums are masked"),
        ("--site-effect", "masks hide only part of the fit's sums"),
    ],
)
def test_an_exact_fit_is_masked_by_default_and_sends_only_what_it_lists(
    fedloom, tmp_path, flags, notice
):
    clinics(tmp_path / "sites")
    port = free_port()
    server = fedloom.start(
        f"server --target ill --clients 3 --out run --linger 0 --port {port} {flags}"
    )
    proxy = Proxy(port)
    try:
        site = fedloom.start(f"client 127.0.0.1:{proxy.port} --local-data sites/a.csv")
        for name in "bc":
            fedloom.start(f"client 127.0.0.1:{port} --local-data sites/{name}.csv")
        server.wait(), site.wait()
    finally:
        proxy.server.stop(0)

    assert notice in server.output and notice in site.output
    allowed = [f"{f}." for item in announced_items(proxy) for f in item.fields.split()]
    messages = [pb.ClientMessage.FromString(each) for each in proxy.up]
    found = {path for message in messages for path, _ in filled(message)}
    assert not {path for path in found if not f"{path}.".startswith(tuple(allowed))}
    # Without a mask, each vector would end in the 1 that counts the site.
    ends = [decode(m.chunk.data)["vector"][-1].item() for m in messages if m.HasField("chunk")]
    assert len(ends) > 10 and 1 not in ends
