"""Writing files as on Windows and macOS, with their system calls patched in."""

import errno
import os
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedloom.common import files


@pytest.mark.parametrize(("windows", "seconds"), [(True, 10), (False, 0)])
def test_a_lock_that_lasts_is_an_error_and_only_windows_waits_for_it(
    tmp_path, monkeypatch, windows, seconds
):
    def locked(draft, path):
        raise PermissionError(13, "Access is denied")

    (path := tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(files, "WINDOWS", windows)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=(pauses := []).append))
    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(PermissionError):
        files.write_atomically(path, b"new")
    assert sum(pauses) == pytest.approx(seconds)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


@pytest.fixture
def mac(monkeypatch):
    state = SimpleNamespace(calls=[], errno=None)

    def note(call, descriptor):
        state.calls.append((call, stat.S_ISDIR(os.fstat(descriptor).st_mode)))

    def fcntl(descriptor, command):
        if state.errno:
            raise OSError(state.errno, os.strerror(state.errno))
        note(command, descriptor)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC="full"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: note("plain", descriptor))
    return state


@pytest.mark.skipif(sys.platform == "win32", reason="a folder cannot be opened there")
@pytest.mark.parametrize(("error", "call"), [(None, "full"), (errno.ENOTSUP, "plain")])
def test_macos_flushes_the_drive_where_the_file_system_can(tmp_path, mac, error, call):
    mac.errno = error
    files.write_atomically(tmp_path / "file", b"one")
    files.append_durably(tmp_path / "file", b" two")
    assert mac.calls == [(call, False), (call, True), (call, False)]  # file, folder, file
    assert (tmp_path / "file").read_bytes() == b"one two"


def test_a_failing_drive_is_not_hidden_by_the_weaker_fsync(tmp_path, mac):
    mac.errno = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        files.write_atomically(tmp_path / "file", b"new")
    assert not list(tmp_path.iterdir())
