"""The Compose file, without a Docker engine: its own commands and environment run as processes.

Folders stand in for volumes, and loopback for the network.
"""

import json
import os
import re
import runpy
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.cli import client, server
from fedloom.common.docker_compose import flags_to_variables
from fedloom.common.settings.config import variable
from support import ROOT, events, free_port, lacking, metrics, wait_until
from support.install import install
from support.tables import clinics

DOCKERFILE = (ROOT / "Dockerfile").read_text()
OWNER = 4321


def config(project=ROOT, **shell):
    if not shutil.which("docker-compose"):
        lacking("docker-compose is not installed")
    command = ["docker-compose", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **shell}
    return json.loads(subprocess.check_output(command, cwd=project, env=environment))["services"]


def test_every_setting_passes_from_the_shell_but_those_that_the_file_must_fix():
    names = {name for group in server.GROUPS + client.GROUPS for name in group.model_fields}
    fixed = {"host", "advertise", "invite", "invite_file", "state_dir", "data_dir", "cache_dir"}
    fixed |= {"dashboard_host"}
    shell = {variable(name): "7" for name in names - fixed | {"config"}} | {"HF_ENDPOINT": "7"}
    for service in config(**shell).values():
        assert shell.items() <= service["environment"].items()


def test_the_list_of_variables_is_current_and_an_unset_one_stays_unset():
    written = runpy.run_path(str(ROOT / "scripts/write_settings.py"))["variables"]()
    assert (ROOT / "docker/variables.env").read_text() == written, "run `make docs`"
    assert not config()["server"]["environment"].get("FEDLOOM_ALPHA")


@pytest.mark.parametrize(
    "message, expected",
    [
        ("Try --lr 0.001, or --grad-clip 5.", "Try FEDLOOM_LR=0.001, or FEDLOOM_GRAD_CLIP=5."),
        (
            "Raise --rounds above 2, or choose --out.",
            "Raise FEDLOOM_ROUNDS above 2, or choose FEDLOOM_OUT.",
        ),
        ("Use --dp local, or --no-report.", "Use FEDLOOM_DP=local, or FEDLOOM_REPORT=0."),
        ("With --stay a client stays", "With FEDLOOM_STAY=1 a client stays"),
        ("with --config runs/a/config.toml.", "with FEDLOOM_CONFIG=runs/a/config.toml."),
        ("Use `fedloom client --local-data`, my--lr or --round 3.", None),
    ],
)
def test_under_compose_a_message_names_variables(monkeypatch, message, expected):
    assert flags_to_variables(message) == message
    monkeypatch.setenv("FEDLOOM_IN_COMPOSE", "1")
    assert flags_to_variables(message) == (expected or message)


def test_a_container_learns_its_compose_name_from_dockers_dns():
    compose_name = runpy.run_path(str(ROOT / "docker/entrypoint.py"))["compose_name"]
    with socket.socket(type=socket.SOCK_DGRAM) as dns, ThreadPoolExecutor(1) as thread:
        dns.bind(("127.0.0.1", 0))
        name = thread.submit(compose_name, "172.18.0.5", dns.getsockname())
        query, asker = dns.recvfrom(512)
        assert query[12:] == b"\x015\x010\x0218\x03172\x07in-addr\x04arpa\0\0\x0c\0\x01"
        # The second label has 50 characters, and so its length looks like one more digit.
        answer = b"\x15my-client-1-client-12" + b"2" + b"n" * 50 + b"\0"
        dns.sendto(query + b"\xc0\x0c\0\x0c\0\x01\0\0\x02\x58\0\x4a" + answer, asker)
        assert name.result() == "client-12"


def test_clients_scale_and_a_host_folder_of_data_is_mounted():
    assert config()["client"]["deploy"]["replicas"] == 10
    services = config(FEDLOOM_CLIENTS="3", FEDLOOM_DATA_DIR="/srv/my data")
    assert services["client"]["deploy"]["replicas"] == 3
    [port] = services["server"]["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("127.0.0.1", "8642", 8642)
    assert not {"ports", "container_name"} & services["client"].keys()
    assert services["client"]["image"] == services["server"]["image"]
    for service in services.values():
        mounts = {volume["target"]: volume for volume in service["volumes"]}
        data = mounts[service["environment"]["FEDLOOM_DATA_DIR"]]
        assert (data["type"], data["source"]) == ("bind", "/srv/my data")


class Engine:
    def __init__(self, processes, folder):
        self.processes, self.image, self.project = processes, folder / "image", folder / "project"
        self.image.mkdir(), self.project.mkdir()
        allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
        for *sources, target in map(str.split, re.findall(r"^COPY (.+)", DOCKERFILE, re.M)):
            for source in sources:
                assert source in allowed
                copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy(ROOT / source, self.image / target)
        self.programs = install(self.image, folder / "environment")
        self.places = {"/src": self.image, "/tmp": folder / "volumes/tmp"}
        for target in re.search(r"mkdir -m 777 (.+)", DOCKERFILE)[1].split():
            self.places[target] = folder / "volumes" / target[1:]
        for place in self.places.values():
            place.mkdir(parents=True, exist_ok=True)
            place.chmod(0o777)
        shutil.copy(ROOT / "docker-compose.yml", self.project)
        shutil.copytree(ROOT / "docker", self.project / "docker")
        os.chown(self.project, OWNER, OWNER)
        (self.project / "runs").mkdir()  # as Docker would: owned by root

    def _place(self, text):
        return re.sub(r"^/\w+", lambda m: str(self.places[m[0]]), text)

    def execute(self, service, command):
        given = dict(
            pair.split("=") for pair in re.search("^ENV (.+)", DOCKERFILE, re.M)[1].split()
        )
        given |= {name: value for name, value in service["environment"].items() if value}
        environment = {name: self._place(value) for name, value in given.items()}
        assert environment["FEDLOOM_ADVERTISE"] == "server"
        environment |= {"FEDLOOM_ADVERTISE": "127.0.0.1"}
        environment |= {"PATH": f"{self.programs}:{os.environ['PATH']}"}
        # Python here may lie under /root, so the user keeps the right to read, but not to write.
        read = "+dac_read_search"
        keep = ["--securebits", "+no_setuid_fixup", "--inh-caps", read, "--ambient-caps", read]
        words = map(self._place, command)
        return self.processes.execute("setpriv", *keep, *words, env=environment, cwd=self.project)

    def up(self, scale, late=0, **shell):
        services = config(self.project, **shell)
        entrypoint = json.loads(re.search("^ENTRYPOINT (.+)", DOCKERFILE, re.M)[1])
        server, client = services["server"], services["client"]
        started = [self.execute(server, entrypoint + server["command"])]

        def healthy():
            assert started[0].poll() is None, started[0].output
            check = self.execute(server, server["healthcheck"]["test"][1:])
            wait_until(lambda: check.poll() is not None)
            return check.poll() == 0

        assert client["depends_on"]["server"]["condition"] == "service_healthy"
        wait_until(healthy)
        started += [self.execute(client, entrypoint + client["command"]) for _ in range(scale)]
        started[0].wait()
        started += [self.execute(client, entrypoint + client["command"]) for _ in range(late)]
        return [process.wait() for process in started]


@pytest.fixture
def engine(fedloom, tmp_path):
    if not (shutil.which("setpriv") and os.geteuid() == 0):
        lacking("standing in for the Docker engine needs root and setpriv")
    return Engine(fedloom, tmp_path)


@pytest.mark.slow
def test_up_with_too_many_clients_then_again_then_with_too_few(engine):
    shell = {"DATASET": "digits", "CLIENTS": "2", "ROUNDS": "2", "PORT": str(free_port())}
    shell = {f"FEDLOOM_{name}": value for name, value in (shell | {"LINGER": "3"}).items()}
    logs = engine.up(3, **shell)
    assert "Dashboard: http://127.0.0.1:" in logs[0]
    [folder] = (engine.project / "runs").iterdir()
    assert len(metrics(folder)) == 3 and sum("Standing by" in log for log in logs) == 1
    assert {path.stat().st_uid for path in [folder.parent, folder, *folder.iterdir()]} == {OWNER}
    code = (folder / "invite").read_text().strip().split("/")[1]
    assert not any(code in log for log in logs)

    assert not re.search(r"pid \d", logs[0])

    server, *clients = engine.up(1, late=1, **shell)
    assert "already finished. Raise FEDLOOM_ROUNDS above 2" in server
    assert all("Finished 2 rounds" in log for log in clients)

    fewer = {"FEDLOOM_CLIENTS": "3", "FEDLOOM_JOIN_TIMEOUT": "2", "FEDLOOM_LINGER": "0"}
    engine.up(2, **shell | fewer)
    [other] = set((engine.project / "runs").iterdir()) - {folder}
    assert "set FEDLOOM_CLIENTS=2" in events(other, "coverage")[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "given", [{"DATASET": "clinics", "TARGET": "ill", "COMPARE_ALONE": "1"}, {"TASK": "task.py"}]
)
def test_tables_and_tasks_come_from_the_checkout(engine, given):
    clinics(engine.project / "clinics", (60, 50))
    shutil.copy(ROOT / "examples/task.py", engine.project)
    shell = given | {"CLIENTS": "2", "ROUNDS": "1", "PORT": str(free_port()), "LINGER": "0"}
    engine.up(2, **{f"FEDLOOM_{name}": value for name, value in shell.items()})
    [folder] = (engine.project / "runs").iterdir()
    assert metrics(folder)[1]["participants"] == "2"
    assert (folder / "sites.csv").exists() == ("TARGET" in given)
