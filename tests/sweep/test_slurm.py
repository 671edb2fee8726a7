"""Against a real SLURM of one node."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from tests.helpers import TINY, assert_same_sweeps, table
from tests.sweep.processes import ROOT, Command, wait_until

SLURM = ("hydra/launcher=slurm", "hydra.launcher.gpus=false", "hydra.launcher.cpus=1", "hydra.launcher.poll=0.5")
HANGING = (*TINY, "matcher._target_=tests.faults.Faulty", "matcher.fault=hang", "matcher.after=7", "anchors.k=1,3")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        ports = [str(find_free_network_port()) for _ in range(2)]
        daemons = subprocess.Popen(["bash", Path(__file__).with_name("slurm-cluster.sh"), folder, *ports])
        for name, value in {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "PYTHONPATH": ROOT,
            "GLOO_SOCKET_IFNAME": "lo",
        }.items():
            patch.setenv(name, str(value))
        try:
            wait_until(lambda: Path(folder, "slurmd.pid").exists() and slurm("sinfo", "-h", "-o", "%t") == "idle", 60)
            yield
        finally:
            daemons.terminate()
            daemons.wait()


@pytest.fixture(autouse=True)
def _empty_queue(cluster):
    yield
    slurm("scancel", "--me")
    wait_until(lambda: not slurm("squeue", "-h"), 60)


def statuses():
    return [row["status"] for row in table("o/results.csv")]


@pytest.mark.parametrize(
    ("how", "more"),
    [
        ("scancel --signal=USR2", "data.workers=1"),  # what SLURM sends before a time limit or a pre-emption
        pytest.param("scancel --signal=USR2", "trainer.devices=2", marks=pytest.mark.slow),
        pytest.param("scontrol requeue", "data.workers=1", marks=pytest.mark.slow),
        pytest.param("time limit", "data.workers=0", marks=pytest.mark.slow),
    ],
)
def test_a_requeued_job_resumes_and_finishes_with_the_shell_closed(ssd, how, more):
    Path("fault").touch()
    arguments = (
        "train",
        "-m",
        *HANGING,
        more,
        *SLURM,
        f"hydra.launcher.minutes={2 if how == 'time limit' else 30}",
        "out=o",
    )
    command = Command(*arguments)
    wait_until(Path("hanging").exists)
    command.kill()
    command.wait()
    job = slurm("squeue", "-h", "-o", "%i")
    assert f"SLURM job {job} is working in" in ssd("train", "-m", *HANGING, more, "out=o", status=2).err
    if how != "time limit":
        slurm(*how.split(), job)
    # The switch stays on: only a job that resumes makes too few calls to hang again.
    wait_until(lambda: Path("o/results.csv").exists() and statuses() == ["finished"] * 2, 240)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert "done: 2." in ssd(*arguments).out
    Path("fault").unlink()
    ssd("train", "-m", *HANGING, more, "out=local")
    assert_same_sweeps("o", "local")


@pytest.mark.slow
def test_a_second_command_follows_the_job_of_the_first(ssd):
    Path("fault").touch()
    first = Command("train", "-m", *HANGING, *SLURM, "out=o")
    wait_until(Path("hanging").exists)
    first.terminate()
    assert "The cluster's jobs go on" in first.communicate()[0]
    job, second = slurm("squeue", "-h", "-o", "%i"), Command("train", "-m", *HANGING, *SLURM, "out=o")
    assert next(line for line in second.stdout if line.startswith("SLURM")).startswith(f"SLURM jobs {job} go on")
    Path("fault").unlink()
    assert second.wait() == 0
    assert statuses() == ["finished"] * 2


@pytest.mark.slow
def test_a_job_of_two_tasks_trains_under_ddp(ssd):
    ssd("train", *TINY, *SLURM, "trainer.devices=2", "out=o")
    assert len(table("o/history.csv")) == 2
    assert len(list(Path("o/slurm").glob("*_log.out"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "devices"), [("error", 1), ("die", 1), ("die", 2)])
def test_a_job_that_fails_is_named_and_the_others_finish(ssd, fault, devices):
    Path("fault").touch()
    faulty = ("matcher._target_=tests.faults.Faulty", f"matcher.fault={fault},null", f"trainer.devices={devices}")
    ssd("train", "-m", *TINY, *SLURM, *faulty, "hydra.launcher.jobs=2", "out=o", status=1)
    assert statuses() == ["failed", "finished"]


@pytest.mark.slow
def test_a_job_that_runs_out_of_memory_is_split(ssd):
    Path("fault").touch()
    faulty = ("matcher._target_=tests.faults.Faulty", "matcher.fault=memory", "anchors.k=1,2,3")
    ssd("train", "-m", *TINY, *SLURM, *faulty, "out=o")
    assert len(list(Path("o/groups").glob("*/trained"))) == 2


@pytest.mark.slow
def test_a_job_sent_from_inside_another_does_not_inherit_its_settings(ssd, monkeypatch):
    # Inherited, these ask srun for memory in two ways at once, which it refuses.
    for name, value in {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "1000", "SLURM_MEM_PER_NODE": "1000"}.items():
        monkeypatch.setenv(name, value)
    ssd("train", *TINY, *SLURM, "out=o")
    assert len(table("o/history.csv")) == 2
    assert os.environ["SLURM_JOB_ID"] == "999"


def test_a_job_that_slurm_refuses_gets_one_sentence(ssd):
    [line] = ssd("train", *TINY, *SLURM, "hydra.launcher.partition=none", status=2).err.splitlines()
    assert "invalid partition" in line


@pytest.mark.slow
def test_a_race_takes_its_rounds_on_the_cluster_as_it_does_here(ssd):
    race = "train", "-m", *TINY, "hydra/sweeper=race", "backbone.frozen=false", "anchors.k=1,2,3", "seed=0,1"
    ssd(*race, *SLURM, "out=o")
    ssd(*race, "out=here")
    assert [row["joint_heads"] for row in table("o/screening/results.csv")][:3] == ["3"] * 3
    assert_same_sweeps("o/screening", "here/screening")
    assert statuses() == [row["status"] for row in table("here/results.csv")]
    assert table("o/variants.csv")[0]["val/voc07_map"] == table("here/variants.csv")[0]["val/voc07_map"]
