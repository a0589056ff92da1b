import errno
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelgym_cli import InputError, UnavailableError
from modelgym_cli.files.outputs import atomic_write, check_outputs, folder_lock

HOLD_THE_LOCK = """import pathlib, time
from modelgym_cli.files.outputs import folder_lock
with folder_lock(pathlib.Path()):
    print("locked", flush=True)
    time.sleep(600)"""


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(UnavailableError, match="no room"), atomic_write(path) as file:
        file.write(b"half of the new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_the_folder_lock_admits_one_at_a_time_and_leaves_no_file(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment(_):
        with folder_lock(tmp_path):
            value = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment, range(200)))
    assert counter.read_text() == "200"
    assert list(tmp_path.iterdir()) == [counter]


def test_the_folder_lock_is_refused_while_held_and_freed_by_a_kill(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLD_THE_LOCK], stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "locked\n"
            with pytest.raises(InputError, match="In use"), folder_lock(tmp_path, "In use."):
                pass
        finally:
            holder.kill()
    with folder_lock(tmp_path, "In use."):
        pass
    assert list(tmp_path.iterdir()) == []


def test_another_programs_lock_on_the_folder_itself_is_no_obstacle(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with folder_lock(tmp_path, "In use."):
            pass
    finally:
        os.close(descriptor)


def test_work_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with folder_lock(tmp_path), atomic_write(tmp_path / "out") as file:
        file.write(b"new")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("output", ["/proc/report.json", "a" * 300], ids=["takes no file", "too long"])
def test_a_place_that_only_seems_writable_is_refused_before_the_work(output):
    with pytest.raises(InputError, match="Cannot write"):
        check_outputs([Path(output)])
