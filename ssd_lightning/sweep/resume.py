"""What an earlier command has left in `out` that this one can go on from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ssd_lightning.config import Config, without
from ssd_lightning.errors import UserError
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.runs.provenance import settings_digest
from ssd_lightning.sweep.slurm import queued_job


def carry_over(
    left: Sequence[Run], runs: Sequence[Run], configs: Mapping[str, Config]
) -> tuple[list[Group], list[Run]]:
    """Returns the earlier groups that can serve some of the runs that are `left`, and the runs that need new ones.

    An interrupted group stays as it was. A new run joins the training of any of `runs` that differs from it only in
    `nms`. `configs` has the config of each run that is left, by its identity.
    """
    if not left:
        return [], []
    groups = {folder: resumable_group(folder) for folder in {run.group_folder for run in runs} if folder}
    trainings = defaultdict(list)
    for run in runs:
        if run.group_folder and (group := groups[run.group_folder]):
            for training in group.trainings:
                if _has(training, run) and group.owns(training[0]):
                    trainings[_training(configs.get(run.identity) or run.config)].append((run, group, training))

    resumed, fresh = {}, []
    for run in left:
        hosts = [
            (group, training)
            for other, group, training in trainings[_training(configs[run.identity])]
            if _has_same_provenance(run, other)
            and (group.owns(run) if _has(training, run) else not queued_job(group.folder))
        ]
        if not hosts:
            fresh.append(run)
            continue
        host, training = max(hosts, key=lambda host: _has(host[1], run))
        resumed[host.folder] = host
        if not _has(training, run):
            training.append(run)
            host.joining.append(run)
    return list(resumed.values()), fresh


def resumable_group(folder: Path) -> Group | None:
    """Returns the group in this folder, if it has a checkpoint or a cluster's job to go on from."""
    with suppress(UserError):  # one of its folders was removed
        group = Group.read(folder)
        group.resumes = True
        if (group.trained.exists() or all(map(group.owns, group.runs))) and (group.last.exists() or queued_job(folder)):
            return group
    return None


def _has(training: Sequence[Run], run: Run) -> bool:
    return any(other.folder == run.folder for other in training)


def _has_same_provenance(run: Run, other: Run) -> bool:
    ours, theirs = run.provenance, other.provenance
    return (ours.data, ours.checkpoint) == (theirs.data, theirs.checkpoint) and not ours.changed_modules(theirs)


def _training(config: Config) -> str:
    return settings_digest(without(config, "nms"))
