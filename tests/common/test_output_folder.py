"""The rule that fedloom overwrites only what it wrote for the same run."""

import os
import sys

import pytest

from fedloom.common import files
from fedloom.common.output_folder import OutputFolder

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links and permissions")


def write(path, owner, *, is_private=False, **contents):
    with OutputFolder(path, owner, is_private=is_private) as folder:
        for name, text in contents.items():
            folder.write(name, text.encode())


def listing(path):
    found = (each for each in path.rglob("[!.]*") if each.is_file())
    return {each.relative_to(path).as_posix(): each.read_text() for each in found}


def test_an_owner_replaces_its_own_file_until_someone_edits_it(tmp_path):
    write(tmp_path, "run", a="first")
    write(tmp_path, "run", a="second")
    assert listing(tmp_path) == {"a": "second"}
    (tmp_path / "a").write_text("edited")
    write(tmp_path, "run", a="third")
    assert listing(tmp_path) == {"a": "third", "earlier-1/a": "edited"}


def test_another_owners_files_move_aside_together_and_unrelated_ones_stay(tmp_path):
    (tmp_path / "notes").write_text("mine")
    write(tmp_path, "one", a="1", b="2")
    write(tmp_path, "two", a="3")
    assert listing(tmp_path) == {"a": "3", "notes": "mine", "earlier-1/a": "1", "earlier-1/b": "2"}


def test_a_killed_writer_still_owns_its_file_even_if_the_record_is_cut_short(tmp_path):
    OutputFolder(tmp_path, "run", is_private=False).write("a", b"first")
    with (tmp_path / ".written").open("a") as record:
        record.write('\n{"name": "a", "own')
    write(tmp_path, "run", a="second")
    assert listing(tmp_path) == {"a": "second"}


def test_a_write_that_fails_moves_nothing(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(ZeroDivisionError), OutputFolder(tmp_path, "", is_private=False).open("a"):
        raise ZeroDivisionError
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_only_an_owners_own_files_and_subfolders_are_deleted(tmp_path):
    (tmp_path / "logs").mkdir()
    for name in "b", "logs/old":
        (tmp_path / name).write_text("mine")
    write(tmp_path, "run", a="1")
    folder = OutputFolder(tmp_path, "run", is_private=False)
    folder.remove(["a", "b"])
    (folder.empty_subfolder("logs") / "new").write_text("the run's")
    folder.empty_subfolder("logs")
    assert listing(tmp_path) == {"b": "mine", "earlier-1/logs/old": "mine"}


@posix_only
def test_a_link_stays_and_its_file_keeps_its_permissions(tmp_path):
    (target := tmp_path / "target").write_text("mine")
    target.chmod(0o640)
    (out := tmp_path / "out").mkdir()
    (out / "a").symlink_to(target)
    for text in "first", "second":
        write(out, "run", a=text)
        assert (out / "a").is_symlink() and target.read_text() == text
        assert target.stat().st_mode & 0o777 == 0o640
    assert listing(out) == {"a": "second", "earlier-1/a": "mine"}
    files.write_atomically(out / "a", b"a secret", is_secret=True)
    assert target.stat().st_mode & 0o777 == 0o600


@posix_only
def test_a_pipe_is_refused_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(OSError, match="not an ordinary file"):
        write(tmp_path, "run", a="1")
    assert (tmp_path / "a").is_fifo()
