"""Installing fedloom outside the checkout, with no network."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def pip(*arguments, python=sys.executable):
    subprocess.run([python, "-m", "pip", *map(str, arguments), *OFFLINE], check=True)


def install(requirement, folder):
    """A new environment that borrows this one's libraries, but not its fedloom. Returns bin/."""
    venv.create(folder, symlinks=True)
    # The editable install is itself a .pth file, and those are not followed from another.
    site = next(Path(folder).glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip("install", "--ignore-installed", requirement, python=folder / "bin/python")
    assert (site / "fedloom/server/jobs/round.py").exists()
    assert not {"server", "client", "common", "api"} & {path.name for path in site.iterdir()}
    return folder / "bin"
