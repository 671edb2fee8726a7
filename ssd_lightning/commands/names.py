"""The commands that make run folders. This table imports nothing, so that a mistake is found quickly."""

from typing import NamedTuple


class Entry(NamedTuple):
    command: str  # its module here, and its class
    keys: tuple[str, ...]  # those at the top of its config


_TRAINING = (
    *("data", "augment", "backbone", "head", "anchors", "matcher", "coder", "loss", "optimizer", "schedule"),
    *("ema", "nms", "monitor", "trainer", "logger", "seed", "checkpoint", "trust"),
)
ENTRIES = {
    "train": Entry("train:Train", _TRAINING),
    "promote": Entry("promote:Promote", _TRAINING),
    "explain": Entry("tools:Explain", (*_TRAINING, "image", "split", "score")),
    "lr": Entry("tools:FindRate", (*_TRAINING, "steps")),
    "eval": Entry("evaluate:Eval", ("checkpoint", "detections", "split", "trust", "data", "nms", "trainer")),
    "data": Entry("data:Survey", ("data",)),
    "anchors": Entry("anchors:Judge", ("data", "anchors", "matcher", "fit", "budget", "augmented", "augment", "seed")),
}
