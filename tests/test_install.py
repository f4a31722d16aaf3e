import shutil
import subprocess

import pytest

from support import ROOT
from support.install import install, pip


@pytest.mark.parametrize(("source", "method"), [("wheel", "fork"), ("git", "spawn")])
@pytest.mark.slow
def test_it_runs_when_installed_beside_a_users_own_server_py(fedloom, tmp_path, source, method):
    copy = tmp_path / "source"
    untracked = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=untracked)
    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, copy)
        requirement = next(tmp_path.glob("fedloom-*.whl"))
    else:
        for command in "init", "add .", "-c user.name=t -c user.email=t@example.org commit -m all":
            subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
        requirement = f"git+{copy.as_uri()}"
    programs = install(requirement, tmp_path / "environment")
    shutil.rmtree(copy)

    for name in "server", "client", "common":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported the wrong module')")
    # `python -m` puts the user's folder first on the path.
    entry = [programs / "fedloom"] if source == "wheel" else [programs / "python", "-m", "fedloom"]
    arguments = f"run --dataset digits --clients 2 --rounds 1 --start-method {method}".split()
    assert "Finished 1 round" in fedloom.execute(*entry, *arguments).wait()
