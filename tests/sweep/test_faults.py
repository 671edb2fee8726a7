import random
import shlex
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.helpers import TINY, assert_same, assert_same_sweeps, metrics, quick_and_slow, table, weights
from tests.runs.wandb_files import offline_run
from tests.sweep.processes import Command, wait_until

FAULTY = (*TINY, "matcher._target_=tests.faults.Faulty")


def statuses(out="o"):
    return [row["status"] for row in table(f"{out}/results.csv")]


def folder(row, out="o"):
    return Path(out) / table(f"{out}/results.csv")[row]["run"]


@pytest.fixture
def fault(ssd):
    Path("fault").touch()
    return Path("fault")


@pytest.mark.parametrize("devices", ["trainer.devices=1", pytest.param("trainer.devices=2", marks=pytest.mark.slow)])
def test_a_variant_that_diverges_leaves_the_others_as_they_would_be(ssd, devices):
    said = ssd("train", "-m", *TINY, devices, "optimizer.lr=1e30,0.01", "out=o", status=1).out
    ssd("train", *TINY, devices, "optimizer.lr=0.01", "out=alone")
    assert statuses() == ["diverged", "finished"]
    assert "lower optimizer.lr" in said
    assert_same(weights(folder(1)), weights("alone"))
    assert "done: 2." in ssd("train", "-m", *TINY, devices, "optimizer.lr=1e30,0.01", "out=o", status=1).out


def test_a_single_run_that_diverges_says_so(ssd):
    assert "diverged" in ssd("train", *TINY, "optimizer.lr=1e30", "out=o", status=1).out


@pytest.mark.parametrize(
    "how",
    quick_and_slow(["trainer.devices=1", "trainer.devices=2", "hydra/launcher=basic"], lambda how: how.endswith("1")),
)
@pytest.mark.parametrize("after", [2, pytest.param(3, marks=pytest.mark.slow)], ids=["training", "validation"])
def test_a_users_class_that_raises_fails_its_variant_alone(ssd, fault, how, after):
    command = ("train", "-m", *FAULTY, how, "matcher.fault=error,null", f"matcher.after={after}", "out=o")
    ssd(*command, status=1)
    assert statuses() == ["failed", "finished"]
    assert table("o/results.csv")[0]["error"] == "ZeroDivisionError: the user's own bug"
    fault.unlink()
    assert "Trainings: 1." in ssd(*command).out or "basic" in how
    assert_same(weights(folder(0)), weights(folder(1)))


def test_a_members_error_in_the_shared_backward_pass_fails_it_alone(ssd):
    losses = "loss._target_=ssd_lightning.training.MultiBoxLoss,tests.faults.BrokenBackward"
    ssd("train", "-m", *TINY, losses, "anchors.k=1,3", "out=o", status=1)
    assert statuses() == ["finished"] * 2 + ["failed"] * 2


@pytest.mark.parametrize("devices", [pytest.param("trainer.devices=1", marks=pytest.mark.slow), "trainer.devices=2"])
def test_when_a_worker_or_a_rank_dies_the_other_groups_finish_and_it_resumes(ssd, fault, devices):
    command = (
        "train",
        "-m",
        *FAULTY,
        devices,
        "hydra.launcher.group_size=1",
        "matcher.fault=die,null",
        "matcher.after=7",
    )
    ssd(*command, "out=o", status=1)
    assert statuses() == ["failed", "finished"]
    assert len(table(folder(0) / "history.csv")) == 1
    ssd(*command, "out=o")  # it needs too few calls now to meet the fault, unless it starts again
    assert_same(weights(folder(0)), weights(folder(1)))


@pytest.mark.parametrize("how", ["memory", pytest.param("oom_killer", marks=pytest.mark.slow)])
def test_a_group_that_runs_out_of_memory_is_split(ssd, fault, how):
    command = ("train", "-m", *FAULTY, f"matcher.fault={how}", "anchors.k=1,2,3,4")
    ssd(*command, "out=o")
    assert len(list(Path("o/groups").glob("*/trained"))) == 2
    fault.unlink()
    ssd(*command, "out=roomy")
    assert_same_sweeps("o", "roomy")


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_full_disk_is_named_and_the_last_checkpoint_still_loads(ssd, fault, sweep):
    command = ("train", *sweep, *TINY, "trainer.callbacks=[{_target_:tests.faults.FillDisk}]", "out=o")
    said = ssd(*command, status=1 if sweep else 2)
    assert "last.ckpt (No space left on device): make room" in said.out + said.err
    [last] = Path("o").rglob("last.ckpt")
    assert torch.load(last, weights_only=True)["global_step"] == 2
    fault.unlink()
    ssd(*command)


@pytest.mark.parametrize(
    ("sent", "sweep"),
    [
        (signal.SIGINT, ["-m", "anchors.k=1,3"]),
        pytest.param(signal.SIGTERM, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, ["-m", "anchors.k=1,3"], marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, ["-m", "anchors.k=1,3", "hydra/launcher=basic"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_stops_it_and_the_printed_command_resumes(ssd, fault, sent, sweep):
    arguments = ("train", *FAULTY, *sweep, "matcher.fault=hang", "matcher.after=7")
    command = Command(*arguments)
    wait_until(Path("hanging").exists)
    [out] = Path("outputs").iterdir()
    assert "Another command is using" in ssd(*arguments, f"out={out}", status=2).err
    command.send_signal(sent)
    said = command.communicate(timeout=60)[0]
    assert command.returncode == 130, said
    wait_until(lambda: not command.descendants())
    assert {len(table(path)) for path in out.rglob("history.csv")} == {1}
    fault.unlink()
    ssd(*shlex.split(said.partition("finished epoch: ")[2].splitlines()[0])[1:])
    assert {len(table(path)) for path in out.rglob("history.csv")} == {2}


def test_an_interrupted_group_resumes_even_if_the_sweep_has_grown(ssd, fault):
    command = ("train", "-m", *FAULTY, "matcher.fault=die", "matcher.after=7", "out=o")
    ssd(*command, "anchors.k=1,3", status=1)
    ssd(*command, "anchors.k=1,2,3", status=1)
    assert statuses() == ["finished", "failed", "finished"]  # only the new one started from the beginning


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_9_at_random_moments_loses_nothing(ssd, kills):
    arguments = ["train", "-m", *TINY, "logger=wandb", "head.channels=96", "ema=0.9", f"trainer.max_epochs={2 * kills}"]
    arguments += ["anchors.k=1,3", "nms.iou=0.45,0.6", "seed=0,1", "data.workers=1"]
    rng, out = random.Random(0), Path("o")

    def written(pattern, since):
        try:
            return any(path.stat().st_mtime > since for path in out.glob(pattern))
        except FileNotFoundError:
            return False

    moments = ["groups/*/.last.ckpt.partial", "groups/*/last.ckpt", "*/.best.ckpt.partial", "groups/*/group.json"]
    for kill in range(kills):
        start, command = time.time(), Command(*arguments, "out=o")
        moment = "*/wandb/offline-run-*" if kill == kills - 1 or kill == kills // 2 > 1 else moments[kill % 4]
        # A partial file may come and go unseen, and a best one may not come at all.
        signs = [moment, "groups/*/last.ckpt"] if "partial" in moment else [moment]
        wait_until(lambda: any(written(sign, start) for sign in signs) or command.poll() is not None)  # noqa: B023
        time.sleep(0 if "partial" in moment else rng.uniform(0, 0.3))
        command.kill()
        assert command.wait() == -signal.SIGKILL
        wait_until(lambda: not command.descendants(), 30)  # noqa: B023
    ssd(*arguments, "out=o")
    ssd(*arguments, "out=calm")
    assert_same_sweeps("o", "calm")
    for row in range(8):
        logged = offline_run(folder(row))
        assert [entry["epoch"] for entry in logged.history if "epoch" in entry] == list(range(1, 2 * kills + 1))
        assert metrics(folder(row)).items() <= logged.summary.items()


@pytest.mark.slow
def test_a_command_that_a_test_leaves_hanging_is_killed_with_its_workers(tmp_path):
    hanging = "matcher._target_=tests.faults.Faulty", "matcher.fault=hang", "matcher.after=0"
    command = Command("train", "-m", *TINY, *hanging, f"out={tmp_path}")
    wait_until(lambda: any(tmp_path.rglob("worker.log")))
    Command.kill_all()
    wait_until(lambda: not command.descendants(), 10)
    assert command.returncode == -signal.SIGKILL
