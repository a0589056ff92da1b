"""Models and their processors change together, whichever step fails."""

import errno
import itertools
import os
import pathlib
import shutil
from pathlib import Path

import pytest

from modelgym_cli import UnavailableError
from modelgym_cli.graph.io import saving
from modelgym_cli.graph.io.loading import load_model
from tests.support import graphs

MODELS = ("encoder.onnx", "decoder.onnx")
OLD = {"e.processor/tokenizer.json": b"old", "e.processor/vocab.txt": b"old"}
NEW = {"e.processor/tokenizer.json": b"new", "e.processor/vocab.txt": None, "d.processor/tokenizer.json": b"new"}
CALLS = ("fsync", "link", "mkdir", "replace", "rmdir", "symlink", "unlink")


@pytest.fixture(params=["one file", pytest.param("weights file", marks=pytest.mark.slow)])
def save(request, monkeypatch):
    """A function that writes the old or the new version of everything into a folder."""
    if request.param == "weights file":
        monkeypatch.setattr(saving, "_SINGLE_FILE_BYTES", 2000)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    old, new = (load_model(graphs.mlp(f"{seed}.onnx", seed)).model for seed in (0, 1))

    def write(folder, companions):
        models = {Path(folder, name): old if companions is OLD else new for name in MODELS}
        saving.save_models(models, {Path(folder, name): content for name, content in companions.items()})

    write("old", OLD)
    write("new", NEW)
    return write


def seen_in(folder):
    """Return what a program would read at each path, having checked that the models have their weights."""
    paths = {name: Path(folder, name) for name in (*MODELS, *NEW)}
    for name in MODELS:
        if paths[name].exists():
            load_model(paths[name])
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir()}


def replace_call(patch, name, function):
    patch.setattr(os, name, function)
    # Python 3.10's pathlib keeps references of its own to these.
    if hasattr(accessor := getattr(pathlib, "_normal_accessor", None), name):
        patch.setattr(accessor, name, function)


def intercept(patch, before):
    """Call `before` ahead of each call that changes the file system."""

    def wrapped(function):
        def call(*arguments, **options):
            before()
            return function(*arguments, **options)

        return call

    for name in CALLS:
        replace_call(patch, name, wrapped(getattr(os, name)))


def states_during(save, monkeypatch):
    """Replace the old files, and return a copy of the folder as a kill before each step would leave it."""
    shutil.copytree("old", "out")
    copies = []
    is_copying = False

    def copy():
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            copies.append(shutil.copytree("out", f"killed{len(copies)}", symlinks=True))
            is_copying = False

    with monkeypatch.context() as patch:
        intercept(patch, copy)
        save("out", NEW)
    return copies


def test_a_kill_at_any_step_leaves_all_old_or_all_new_and_the_next_write_tidies_up(save, monkeypatch):
    old, new = seen_in("old"), seen_in("new")
    copies = states_during(save, monkeypatch)
    states = [seen_in(folder) for folder in copies]
    assert [state for state, _ in itertools.groupby(states)] == [old, new]
    assert files_in("out") == files_in("new")
    for folder in copies:
        save(folder, NEW)
        assert seen_in(folder) == new
        assert not any(path.is_symlink() for path in Path(folder).rglob("*")), folder


@pytest.mark.parametrize("failures", [1, 1000], ids=["once", "from then on"])
def test_a_full_disk_at_any_step_leaves_all_old_or_all_new(save, monkeypatch, failures):
    old, new = seen_in("old"), seen_in("new")
    refusals = 0
    for first in itertools.count():
        folder = shutil.copytree("old", f"out{first}")
        steps = itertools.count()

        def fail(steps=steps, first=first):
            if first <= next(steps) < first + failures:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            intercept(patch, fail)
            try:
                save(folder, NEW)
                allowed = [new]
            except UnavailableError:
                allowed = [old, new]
        assert seen_in(folder) in allowed, f"step {first}"
        if seen_in(folder) == old:
            refusals += 1
            assert failures > 1 or files_in(folder) == files_in("old"), f"step {first}"
        if next(steps) <= first:
            break
    assert refusals > 20


def test_without_links_files_may_be_missing_but_are_never_mixed(save, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    replace_call(monkeypatch, "symlink", refuse)
    old, new = seen_in("old"), seen_in("new")
    for folder in states_during(save, monkeypatch):
        state = seen_in(folder).items()
        assert state <= old.items() or state <= new.items(), folder
    assert seen_in("out") == new
    assert files_in("out") == files_in("new")
