"""A user's own classes, for `_target_`, and ways to make a run go wrong."""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch

from ssd_lightning.model import NMS
from ssd_lightning.training import MultiBoxLoss, SSDMatcher


class PlainMatcher(SSDMatcher):
    pass


class Faulty:
    """The paper's matcher, which goes wrong in its `after`th call of a process while the file `switch` exists."""

    alive = 0

    def __init__(self, threshold=0.5, ignore_above=None, second_choice=True, fault=None, switch="fault", after=1):
        self.matcher, self.fault, self.switch, self.calls_left = SSDMatcher(threshold), fault, Path(switch), after
        Faulty.alive += 1

    def __del__(self):
        Faulty.alive -= 1

    def __call__(self, anchors, targets, predictions):
        self.calls_left -= 1
        # All ranks hang: one that waited for another inside gloo would handle no signal.
        everywhere = self.fault == "hang" or not torch.distributed.is_initialized()
        chosen_rank = everywhere or torch.distributed.get_rank() == 1
        if self.fault and self.calls_left <= 0 and chosen_rank and self.switch.exists():
            getattr(self, self.fault)()
        return self.matcher(anchors, targets)

    def error(self):
        raise ZeroDivisionError("the user's own bug")

    def die(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def hang(self):
        self.switch.with_name("hanging").touch()
        while self.switch.exists():
            time.sleep(0.05)

    def memory(self):
        """There is room for two members."""
        if Faulty.alive > 2:
            raise torch.OutOfMemoryError("out of memory")

    def oom_killer(self):
        if Faulty.alive > 2:
            os.kill(os.getpid(), signal.SIGKILL)


class BrokenBackward(MultiBoxLoss):
    def __call__(self, predictions, match):
        terms = super().__call__(predictions, match)
        return terms._replace(classes=terms.classes.sigmoid().mul_(2))


class FillDisk(pl.Callback):
    """From the second epoch on, the group's checkpoint is written to a device that is always full."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and Path("fault").exists():
            [last] = Path("o").rglob("last.ckpt")
            last.with_name(".last.ckpt.partial").symlink_to("/dev/full")


class BlindToEveryThirdImage(NMS):
    """Finds nothing in images 1, 4, 7...: under three ranks, all that the second one gets."""

    def __call__(self, boxes, scores):
        ids = Ids.current[: len(scores)]
        return super().__call__(boxes, scores * (ids % 3 != 1)[:, None, None])


class Ids(pl.Callback):
    current = None

    def on_validation_batch_start(self, trainer, module, batch, *args):
        Ids.current = batch.targets.ids
