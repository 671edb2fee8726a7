"""Training a group, from its run folders to their results."""

from collections.abc import Callable
from dataclasses import replace

from pytorch_lightning.plugins.environments import ClusterEnvironment

from ssd_lightning.errors import UserError
from ssd_lightning.runs import assemble
from ssd_lightning.runs.checkpoint import Checkpoint
from ssd_lightning.runs.config import build
from ssd_lightning.runs.folder import Group
from ssd_lightning.runs.loggers import Outcome
from ssd_lightning.runs.provenance import environment, identity
from ssd_lightning.training.member import Stop
from ssd_lightning.work.examiner import Examiner
from ssd_lightning.work.progress import ProgressFile
from ssd_lightning.work.recorder import AtomicCheckpointIO, Recorder

_NOTHING_TO_SCORE = Stop("failed", "")  # its runs have ended already, so none records this


def train_group(
    group: Group, cluster: ClusterEnvironment | None = None, release_device: Callable[[], None] = lambda: None
) -> None:
    """Trains, or resumes, and then scores every run's best weights under its own NMS settings.

    Each rank calls `release_device` once it has no more work for its device.
    """
    configs = [runs[0].config for runs in group.trainings]
    data = assemble.training_data(configs[0])
    fingerprint = data.catalog.fingerprint("train", "val")
    if any(
        identity(config, fingerprint, __name__) != runs[0].identity
        for config, runs in zip(configs, group.trainings, strict=True)
    ):
        raise UserError("The data or the code changed while this run waited: run the command again.")
    module = assemble.module(configs, data)
    recorder = Recorder(group, module, data.catalog.categories)
    callbacks = [recorder, ProgressFile(group.progress, recorder.standing)]
    trainer = assemble.trainer(configs[0], callbacks, [AtomicCheckpointIO()], cluster, default_root_dir=group.folder)
    for run in group.waiting(group.runs) if trainer.is_global_zero else []:
        run.write_environment(environment(configs[0]["trainer"]["accelerator"]))
    if group.trained.exists():
        recorder.load(group.last)
    else:
        trainer.fit(module, data, ckpt_path=group.last if group.last.exists() else None, weights_only=True)
        trainer.strategy.barrier()
        if module.active and trainer.is_global_zero:
            group.trained.touch()

    bests, unscored = {}, False
    for member, runs, history in zip(module.members, group.trainings, recorder.histories, strict=True):
        if not group.waiting(runs):
            member.stop = _NOTHING_TO_SCORE
        elif not member.stop:
            bests[member] = best = Checkpoint.load(runs[0].best, trust=True)
            member.ema = None
            member.head.load_state_dict(best.head)
            if not isinstance(best.backbone, str):
                module.backbone.load_state_dict(best.backbone)
            settings = [build(run.config["nms"], "nms") for run in group.waiting(runs)]
            just_scored = member.figures and best.epoch == history[-1]["epoch"]
            unscored |= not just_scored or settings != member.settings
            member.settings = settings
    if unscored:
        trainer.validate(module, data, verbose=False)
    examiner, seconds = Examiner(trainer, module, data), round(recorder.seconds, 1)
    if trainer.is_global_zero:
        examiner.measure_latencies()
    release_device()
    if not trainer.is_global_zero:
        return

    held_out = data.catalog.split("val").contents.tolist() if data.catalog.holds_out else []
    for member, runs, history in zip(module.members, group.trainings, recorder.histories, strict=True):
        for index, run in enumerate(group.waiting(runs)):
            outcome = Outcome(member.stop.status if member.stop else "finished", {}, [], data.classes)
            if not member.stop:
                evidence = examiner.write(run, run.config["monitor"], member, index)
                score = evidence["diagnosis"]["threshold"]
                replace(bests[member], config=run.config, score=score, held_out=held_out).save(run.best)
                outcome.metrics = {f"val/{name}": value for name, value in member.figures[index].items()}
                outcome.metrics |= {"epoch": bests[member].epoch, **examiner.costs(member), "seconds": seconds}
                outcome.pictures = examiner.witness.pictures(member.scored[index][0])
                run.write_metrics(outcome.metrics)
            elif outcome.status == "failed":
                run.group = ""  # the others trained on without it, so another try starts afresh
            run.write_history(history)
            recorder.loggers[run.identity].finish(run, history, outcome)
            run.end(outcome.status, member.stop.error if member.stop else "")
