"""Running groups as SLURM jobs, through submitit. The jobs need nothing from the command that sent them."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from ssd_lightning.config import Config
from ssd_lightning.errors import UserError
from ssd_lightning.files import read_json, write_json, write_text
from ssd_lightning.hardware import keep_freed_memory
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study
from ssd_lightning.runs.folder import Group
from ssd_lightning.settings import Count, Positive, Whole, checked
from ssd_lightning.sweep.devices import Machine, require_working_gpu
from ssd_lightning.sweep.executor import Executor, retry_or_fail
from ssd_lightning.sweep.results import write_results, writing
from ssd_lightning.sweep.worker import Failure, Work, attempt

_JOB, _FAILURE = "slurm-job.txt", "failure.json"
_USERS_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")  # which `clean_env` would hide too


class SlurmExecutor(Executor):
    """One job for each group, with `trainer.devices` tasks on each of `trainer.num_nodes` nodes.

    Args:
        jobs: How many jobs to spread the trainings over, at least.
        gpus: Give each task a GPU. A name, such as "a100", asks for that type.
        minutes: Each job's time limit. A job that reaches it is requeued, and resumes.
        requeues: How often that may happen.
        cpus: For each task.
        memory_gb: For each node.
        setup: Shell lines to run first, such as `module load cuda`.
        sbatch: Any other sbatch options, such as {account: lab}.
        poll: Seconds between looks at the queue.
    """

    @checked
    def __init__(
        self,
        group_size: Count = 16,
        jobs: Count = 1,
        partition: str | None = None,
        gpus: bool | str = True,
        minutes: Count = 240,
        requeues: Whole = 20,
        cpus: Count = 8,
        memory_gb: Count | None = None,
        setup: Sequence[str] = (),
        sbatch: Mapping[str, str | bool] | None = None,
        poll: Positive = 10,
    ) -> None:
        self.group_size, self.jobs, self.gpus, self.requeues, self.poll = group_size, jobs, gpus, requeues, poll
        self.machine = Machine("cuda" if gpus else "cpu", remote=True)
        self.parameters = {
            "job_name": "ssd",
            "partition": partition,
            "time": minutes,
            "signal_delay_s": min(90, 10 * minutes),
            "cpus_per_task": cpus,
            "mem": memory_gb and f"{memory_gb}G",
            "setup": list(setup),
            "stderr_to_stdout": True,
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],
            "additional_parameters": {"requeue": True, **(sbatch or {})},
        }

    def slots(self, config: Config) -> int:
        return self.jobs

    def run(self, work: Work, groups: Sequence[Group], out: Path) -> None:
        if shutil.which("sbatch") is None:
            raise UserError("hydra/launcher=slurm needs sbatch: run the command on the cluster's login node.")
        sent = {queued_job(group.folder) or self._submit(work, group, out): group for group in groups}
        if sent:
            print(f"SLURM jobs {' '.join(sent)} go on if this command ends; scancel stops them.", flush=True)
        while sent:
            time.sleep(self.poll)
            queue = _queue()
            for job in [job for job in sent if queue is not None and job not in queue]:
                group = sent.pop(job)
                if group.waiting(Group.read(group.folder).runs):
                    for half in retry_or_fail(group, out, _failure(group.folder, job)):
                        sent[self._submit(work, half, out)] = half

    def _submit(self, work: Work, group: Group, out: Path) -> str:
        trainer = group.runs[0].config["trainer"]
        kind = f"{self.gpus}:" if isinstance(self.gpus, str) else ""
        gres = f"gpu:{kind}{trainer['devices']}" if trainer["accelerator"] == "cuda" else None
        # submitit would take a % in the path for one of its placeholders.
        if "%" in str(group.folder):
            raise UserError(f"out={out} has a % in it, which SLURM would replace: choose another folder.")
        executor = submitit.SlurmExecutor(group.folder / "slurm", max_num_timeout=self.requeues)
        executor.update_parameters(
            **self.parameters, nodes=trainer.get("num_nodes", 1), ntasks_per_node=trainer["devices"], gres=gres
        )
        (group.folder / _FAILURE).unlink(missing_ok=True)
        try:
            with redirect_stderr(io.StringIO()), _outside_any_job():  # submitit prints what it also raises
                job = executor.submit(_Task(), work, group.folder, out).job_id
        except FailedJobError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"SLURM refused the job ({reason}): correct the hydra.launcher settings.") from None
        write_text(group.folder / _JOB, job)
        return job


class _Task(submitit.helpers.Checkpointable):
    """What each rank of a job runs. Requeued, it is called again as it was, and finds the group's checkpoint."""

    def __call__(self, work: Work, folder: Path, out: Path) -> None:
        # A pre-emption starts with SIGTERM, which kills loaders and so causes errors, and ends with a requeue.
        preempted = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: preempted.set())
        with writing(out):
            if "SLURM_RESTART_COUNT" in os.environ and (folder / _FAILURE).exists():  # the requeue's doing
                (folder / _FAILURE).unlink()
                group = Group.read(folder)
                for run in group.runs:
                    if run.status == "failed" and group.owns(run):
                        run.end("pending")
        from pytorch_lightning.plugins.environments import SLURMEnvironment

        keep_freed_memory(unlimited=True)
        failure = attempt(partial(_on_this_node, work), folder, cluster=SLURMEnvironment(auto_requeue=False))
        if failure:
            while preempted.wait(1):
                signal.pause()
            with writing(out):
                if not (folder / _FAILURE).exists():  # the first rank to fail knows why
                    write_json(folder / _FAILURE, failure)
                    group = Group.read(folder)
                    if not failure.divisible or len(group.trainings) == 1:
                        group.fail(failure.error)
        listed = (out / "sweep.json").exists() and (failure or os.environ["SLURM_PROCID"] == "0")
        if listed and all(run.status != "pending" for run in write_results(out)):
            with writing(out):
                write_report(Study([out]), out)
        if failure:
            sys.exit(1)  # which ends the other ranks


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hides the variables of the job that this command may be running in, which a new job would inherit."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_USERS_SETTINGS)}
    with submitit.helpers.clean_env():
        os.environ.update(settings)
        yield


def _on_this_node(work: Work, group: Group, **options: Any) -> None:
    """Checks the node's GPUs, which could not be seen from the login node, and does the work."""
    if group.runs[0].config["trainer"]["accelerator"] == "cuda":
        require_working_gpu()
    work(group, **options)


def queued_job(folder: Path) -> str | None:
    """Returns the id of the SLURM job that is queued or running for the group in this folder, if any."""
    if not (folder / _JOB).exists() or shutil.which("squeue") is None:
        return None
    job, queue = (folder / _JOB).read_text(), _queue()
    return job if queue is None or job in queue else None


def _queue() -> set[str] | None:
    """Returns the user's job ids, or None while SLURM is silent. submitit would need an accounting database."""
    answer = subprocess.run(["squeue", "--me", "--all", "--noheader", "--format=%i"], capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def _failure(folder: Path, job: str) -> Failure:
    if (folder / _FAILURE).exists():
        return Failure(*read_json(folder / _FAILURE))
    log = "".join(path.read_text(errors="replace") for path in folder.glob(f"slurm/{job}_*log.out"))
    killed_for_memory = any(sign in log for sign in ("oom-kill", "oom_kill", "Out Of Memory"))
    return Failure(f"SLURM job {job} ended early (see {folder / 'slurm'}): run the command again.", killed_for_memory)
