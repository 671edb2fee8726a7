"""A research framework for single-shot detectors. Its parts are in `data`, `model`, `training` and `evaluation`."""

import os

import lazy_loader

# These libraries would otherwise report to their makers. Most read the switch once, as they are imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # asks PyPI for a newer release
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # stores a device id, and sends events to Microsoft
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # sends errors and usage counts, even from offline runs
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # describes the environment in its requests

# Here and in those packages a name is imported on first use, so that a command loads only the libraries it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
