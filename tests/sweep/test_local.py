"""The local executor, with made-up GPUs and work that only notes where and when it ran."""

import json
import os
import time
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.display import _milestones
from ssd_lightning.sweep.local import LocalExecutor
from ssd_lightning.training.latency import WaitForTiming, exclusive_device
from tests.sweep.processes import wait_until


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def executor_on(gpus, cores, monkeypatch, **settings):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    executor = LocalExecutor(**settings)
    executor.machine = Machine("cuda", tuple(gpus))
    return executor


def on_gpus(devices=1):
    return {"data": {}, "trainer": {"accelerator": "cuda", "devices": devices}}


def run(executor, work, names, devices=1):
    """Each name is a group, and each of its letters a training. Returns the notes of `note`, oldest first."""
    groups = []
    for name in names:
        runs = [Run(Path.cwd() / letter, letter, "sweep", {}) for letter in name]
        for each in runs:
            each.write_config(on_gpus(devices[name] if isinstance(devices, dict) else devices))
        groups.append(Group.new(Path.cwd(), [[each] for each in runs]))
        groups[-1].save()
    executor.run(work, groups, Path.cwd())
    return sorted((json.loads(path.read_text()) for path in Path().glob("*.note")), key=lambda note: note["start"])


def name_of(group):
    return "".join(each.identity for each in group.runs)


def note(group, start, **more):
    where = {"gpus": os.environ["CUDA_VISIBLE_DEVICES"], "cores": int(os.environ["SSD_CORES"])}
    if os.environ["LOCAL_RANK"] == "0":
        content = {"name": name_of(group), "start": start, "end": time.time()} | where | more
        Path(f"{os.getpid()}.note").write_text(json.dumps(content))


def meet(group, count):
    """Returns only once `count` groups have started."""
    Path(f"{name_of(group)}.started").touch()
    wait_until(lambda: len(list(Path().glob("*.started"))) >= count, 60)


def overlapping(notes):
    """The pairs of groups that were on one GPU at the same time."""
    return {
        frozenset((one["name"], other["name"]))
        for one, other in combinations(notes, 2)
        if set(one["gpus"].split(",")) & set(other["gpus"].split(",")) and other["start"] < one["end"]
    }


def two_at_once(group, release_device):
    start = time.time()
    meet(group, 2)
    note(group, start)


def four_at_once(group, release_device):
    start = time.time()
    meet(group, 4)
    note(group, start)


@pytest.mark.parametrize(
    ("gpus", "cores", "workers", "devices", "at_once"),
    [
        (1, 2, "auto", 1, 1),
        (1, 8, "auto", 1, 2),
        (1, 64, "auto", 1, 4),
        (8, 96, "auto", 1, 24),
        (2, 2, 3, 1, 6),
        (4, 64, 3, 2, 2),
    ],
)
def test_the_cores_decide_how_many_groups_share_a_gpu_and_no_group_is_split_for_that(
    monkeypatch, gpus, cores, workers, devices, at_once
):
    executor = executor_on(map(str, range(gpus)), cores, monkeypatch, workers=workers)
    assert executor.at_once(on_gpus(devices)) == at_once
    assert executor.slots(on_gpus(devices)) == gpus // devices
    assert executor.at_once({"trainer": {"accelerator": "cpu", "devices": 1}}) == (1 if workers == "auto" else workers)


def test_groups_spread_evenly_over_the_users_gpus_and_divide_the_cores(monkeypatch):
    notes = run(executor_on("35", 24, monkeypatch), four_at_once, "abcd")
    assert sorted(note["gpus"] for note in notes) == ["3", "3", "5", "5"]
    assert [note["cores"] for note in notes] == [6] * 4


@pytest.mark.parametrize(("workers", "devices", "expected"), [(1, 1, {"3", "5", "6", "7"}), (4, 2, {"3,5", "6,7"})])
def test_one_worker_or_ddp_has_gpus_of_its_own(monkeypatch, workers, devices, expected):
    notes = run(executor_on("3567", 8, monkeypatch, workers=workers), two_at_once, "abcde", devices)
    assert len(notes) == 5
    assert {note["gpus"] for note in notes} == expected
    assert not overlapping(notes)


def test_a_small_group_takes_what_a_large_one_leaves(monkeypatch):
    notes = run(executor_on("012", 8, monkeypatch, workers=2), two_at_once, "abc", {"a": 2, "b": 2, "c": 1})
    assert {note["name"]: note["gpus"] for note in notes[:2]} == {"a": "0,1", "c": "2"}
    assert not overlapping(notes)


def writes_files_until_the_next_starts(group, release_device):
    start = time.time()
    released = time.time()
    release_device()
    meet(group, 2)
    note(group, start, released=released)


def test_the_next_group_starts_when_a_gpu_is_released(monkeypatch):
    first, second = run(executor_on("0", 2, monkeypatch), writes_files_until_the_next_starts, "ab")
    assert first["released"] < second["start"] < first["end"]


def short_of_memory(group, release_device):
    """`ab` finishes an epoch and runs out of memory. Alone, it does so again if the file `too-large` exists."""
    start, resumed = time.time(), group.last.exists()
    meet(group, 2)
    if name_of(group) == "c":  # it is still on the GPU when the other is due to start again
        wait_until(lambda: list(Path().glob("*.note")), 60)
        time.sleep(0.3)
    note(group, start, resumed=resumed)
    if name_of(group) == "ab" and (not resumed or Path("too-large").exists()):
        group.last.touch()
        raise RuntimeError("CUDA error: out of memory")


@pytest.mark.parametrize(("too_large", "halves"), [(False, []), (True, ["a", "b"])])
def test_a_group_that_runs_out_of_memory_resumes_alone_before_it_is_split(monkeypatch, too_large, halves):
    if too_large:
        Path("too-large").touch()
    notes = run(executor_on("0", 8, monkeypatch), short_of_memory, ["ab", "c"])
    assert [(note["name"], note["resumed"]) for note in notes[2:]] == [("ab", True), *((h, False) for h in halves)]
    assert notes[2]["cores"] == 8
    assert not overlapping(notes[2:])
    assert notes[2]["start"] > max(note["end"] for note in notes[:2])
    assert {Run.read(Path(letter)).status for letter in "abc"} == {"pending"}  # none has failed


def times_or_trains(group, release_device):
    start, callback, module = time.time(), WaitForTiming(), torch.zeros(1)
    if name_of(group) == "a":
        meet(group, 2)
        with exclusive_device():
            start = time.time()
            time.sleep(0.2)
            note(group, start)
        return
    callback.setup(None, module, "fit")
    meet(group, 2)
    batches = []
    while not list(Path().glob("*.note")):
        callback.on_train_batch_start(None, module)
        began = time.time()
        time.sleep(0.05)
        batches.append((began, time.time()))
    callback.teardown(None, module, "fit")
    note(group, start, batches=batches)


def test_no_batch_runs_while_another_group_on_the_gpu_measures_its_latency(monkeypatch):
    notes = {note["name"]: note for note in run(executor_on("0", 8, monkeypatch), times_or_trains, "ab")}
    start, end = notes["a"]["start"], notes["a"]["end"]
    assert notes["b"]["start"] < start < end < notes["b"]["end"]
    assert not any(began < end and start < ended for began, ended in notes["b"]["batches"])


def test_a_log_gets_a_line_for_each_tenth_of_an_evaluation_and_during_a_long_epoch():
    def lines(overdue, **progress):
        run = SimpleNamespace(name="run", status="pending")
        progress |= {"path": "p", "notes": [], "epoch": 0, "seconds_left": 61}
        return _milestones([(run, progress)], overdue)

    early, late, next_tenth = (lines(False, state="scoring", epochs=0, fraction=each) for each in (0.31, 0.39, 0.4))
    assert list(early.values()) == ["Scoring: 31% done, 0:01:01 left (run)"]
    assert early.keys() == late.keys() != next_tenth.keys()
    in_first_epoch = {"state": "training", "epochs": 5, "fraction": 0.05}
    assert not lines(False, **in_first_epoch)
    assert list(lines(True, **in_first_epoch).values()) == ["Training: 5% done, 0:01:01 left (run)"]
