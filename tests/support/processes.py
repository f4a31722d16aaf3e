"""The fedloom command as real processes.

`Processes.start` forks each from a parent that has imported PyTorch, which saves five seconds a
process. `Processes.execute` starts any program from nothing.
"""

import contextlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from . import ROOT, wait_until

if sys.platform == "linux":
    CONTEXT = multiprocessing.get_context("forkserver")
    CONTEXT.set_forkserver_preload(["fedloom.server.setup", "fedloom.lab.simulation.workers"])
else:
    CONTEXT = multiprocessing.get_context("spawn")


def _fedloom(argv, folder, environment, log, prepare):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    if prepare:
        prepare()
    from fedloom.cli.main import main

    main(argv)


def read_from(terminal):
    """For `prepare`: the process gets a keyboard."""
    os.dup2(os.open(terminal, os.O_RDONLY), 0)
    sys.stdin = os.fdopen(0)


class Process:
    def __init__(self, pid, poll, log):
        self.pid, self.poll, self.log = pid, poll, log

    @property
    def output(self):
        return self.log.read_text()

    def expect(self, pattern, timeout=120):
        def found():
            ended = self.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"it ended without {pattern!r}:\n{self.output}"
            return match

        try:
            return wait_until(found, repr(pattern), timeout)
        except AssertionError:
            print(self.output)
            raise

    def wait(self, status=0, timeout=180, traceback=False):
        try:
            wait_until(lambda: self.poll() is not None, "the process to end", timeout)
        finally:
            print(self.output[-3000:])
        assert self.poll() == status
        assert ("Traceback" in self.output) == traceback
        return self.output

    def send(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                self.send(signal.SIGKILL)
            wait_until(lambda: self.poll() is not None, "the process to die")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Processes:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def _log(self):
        log = self.folder / f"process-{len(self.started)}.log"
        log.touch()
        return log

    def start(self, command, *more, env=None, prepare=None):
        argv, log = [*command.split(), *map(str, more)], self._log()
        arguments = argv, self.folder, os.environ | (env or {}), log, prepare
        process = CONTEXT.Process(target=_fedloom, args=arguments)
        process.start()
        self.started.append(Process(process.pid, lambda: process.exitcode, log))
        return self.started[-1]

    def execute(self, *argv, env=None, cwd=None):
        log = self._log()
        with log.open("ab") as file:
            process = subprocess.Popen(
                list(map(str, argv)),
                cwd=cwd or self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.started.append(Process(process.pid, process.poll, log))
        return self.started[-1]

    def site(self, port, table):
        """Start a client that is named after its table, and keeps its results in kept-NAME."""
        name = Path(table).stem
        own = f"--local-data {table} --out kept-{name} --name {name}"
        return self.start(f"client 127.0.0.1:{port} {own}")

    def copy_package(self):
        """Copy fedloom's source. Return its folder, and a function that starts its commands."""
        package = self.folder / "copy/fedloom"
        shutil.copytree(ROOT / "api", package)
        for folder in "cli", "client", "common", "lab", "proto", "server":
            shutil.copytree(ROOT / folder, package / folder)

        def start(command):
            environment = os.environ | {"PYTHONPATH": str(package.parent)}
            return self.execute(sys.executable, "-m", "fedloom", *command.split(), env=environment)

        return package, start

    def end_all(self):
        for process in self.started:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
