"""The folder that `fedloom client --out` names: a site's model, scores and privacy statement.

A site cannot make its personal model or its comparison again, so results are never overwritten.
Results that differ in any way, even those of the same run, move aside together.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import filelock

from ..common.errors import FedloomError, InputError
from ..common.files import read_small_file
from ..common.messages import run_tag
from ..common.output_folder import OutputFolder

MODEL_FILE = "model.safetensors"
METRICS_FILE = "metrics.csv"
STATEMENT_FILE = "privacy.txt"
RUN_TAG_FILE = ".run"  # Says which run the results in the folder belong to.
# `predict` reads these as parts of the model, so none of another origin may stay beside it.
MODEL_FILES = (MODEL_FILE, METRICS_FILE, "schema.toml", "pretrained.json")
RESULT_FILES = (*MODEL_FILES, "sites.csv", STATEMENT_FILE)
TABLE_FILES = ("description.csv", "coefficients.csv", "survival.csv")


class ResultFolder:
    """A site's result folder. It is checked and locked at once, and not only after the run.

    Args:
        path: The folder, which is created if necessary.
        inputs: The files that the site reads, which must stay where they are.
        log: Prints a line for the site's user.
    """

    def __init__(self, path: Path, inputs: Iterable[Path], log: Callable[[str], None]) -> None:
        self.path = path
        self._log = log
        try:
            if (path / ".owner").exists():
                raise InputError(f"{path} is a server's run folder. Choose another --out.")
            self._refuse_inputs(inputs)
            folder = self._files("")
            folder.create()
            tempfile.TemporaryFile(dir=path).close()
            self._lock = folder.lock()
        except filelock.Timeout:
            raise InputError(
                f"Another client is using {path} for its results. Choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write results to {path}: {error.strerror}.") from error

    def close(self) -> None:
        """Unlock the folder."""
        self._lock.release()

    def has_model_of(self, run: str) -> bool:
        """Return whether the folder holds a model from this run."""
        try:
            is_same_run = read_small_file(self.path / RUN_TAG_FILE) == run_tag(run).encode()
        except OSError:
            return False
        return is_same_run and (self.path / MODEL_FILE).exists()

    def write_results(self, run: str, contents: Mapping[str, bytes], statement: str) -> None:
        """Write a run's results, given by file name, and the privacy statement beside them."""
        checksums = [hashlib.sha256(content).hexdigest() for content in contents.values()]
        everything = {
            RUN_TAG_FILE: run_tag(run).encode(),
            STATEMENT_FILE: statement.encode(errors="replace"),
            **contents,
        }
        try:
            with self._files(f"{run} {checksums}") as folder:
                if (self.path / RUN_TAG_FILE).exists() and not folder.recorded_names():
                    self._files("an earlier version").adopt([*RESULT_FILES, RUN_TAG_FILE])
                folder.claim([*everything, *MODEL_FILES])
                # The model comes last, so a folder that has one is complete.
                for name in sorted(everything, key=lambda name: name == MODEL_FILE):
                    folder.write(name, everything[name])
        except OSError as error:
            raise self._write_error(error) from error

    def write_statement(self, run: str, statement: str) -> None:
        """Write the account of what left the site, for a run that has given the site no model.

        Earlier results stay in place with their own privacy.txt, and this file gets another name.
        """
        name = STATEMENT_FILE
        if (self.path / MODEL_FILE).exists():
            name = f"privacy-{run_tag(run)}.txt"
        try:
            with self._files(f"statement {run}") as folder:
                folder.write(name, statement.encode(errors="replace"))
        except OSError as error:
            raise self._write_error(error) from error
        self._log(f"This client's privacy statement is in {self.path / name}")

    def _files(self, owner: str) -> OutputFolder:
        return OutputFolder(self.path, owner, is_private=True, notify=self._log)

    def _refuse_inputs(self, inputs: Iterable[Path]) -> None:
        for source in inputs:
            for result in (self.path / name for name in (*RESULT_FILES, *TABLE_FILES)):
                if result.exists() and source.exists() and result.samefile(source):
                    raise InputError(
                        f"The results would take the place of {source}, which this client reads. "
                        "Choose another --out."
                    )

    def _write_error(self, error: OSError) -> FedloomError:
        return FedloomError(f"Cannot write the results to {self.path}: {error.strerror}.")
