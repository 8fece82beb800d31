"""Named temporary files, and the sweep of those that a killed process left."""

import os
import subprocess
import sys

from support import write

from stepscope.sources import temporary


def left_by_an_ended_process(folder):
    program = f"from stepscope.sources.temporary import temporary_name as name; print(name({str(folder)!r}))"
    return folder / subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def sweep(folder):
    with temporary.temporary_path(str(folder)) as path:
        write(folder / path / "inner", b"x")
    return set(folder.iterdir())


def test_only_stale_leftovers_are_swept(tmp_path):
    ended, running = left_by_an_ended_process(tmp_path), tmp_path / temporary.temporary_name(str(tmp_path))
    elsewhere = tmp_path / ended.name.replace(temporary._machine(), "0" * 8)
    old, users = tmp_path / f".{'a' * 16}.stepscope-partial", tmp_path / "mine.stepscope-partial"
    for path in (ended / "inner", running, elsewhere, old, users):
        write(path, b"x")
    for path in (old, users):
        os.utime(path, (0, 0))
    assert sweep(tmp_path) == {running, elsewhere, users}


def test_a_link_is_not_followed(tmp_path):
    kept = write(tmp_path / "data" / "kept", b"x")
    left_by_an_ended_process(tmp_path).symlink_to(tmp_path / "data")
    assert sweep(tmp_path) == {tmp_path / "data"}
    assert os.path.exists(kept)


def test_another_users_leftovers_stay(tmp_path, monkeypatch):
    write(ended := left_by_an_ended_process(tmp_path), b"x")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert sweep(tmp_path) == {ended}
