"""A research framework for single-shot detectors. Its parts are in `data`, `model`, `training` and `evaluation`."""

import os

from ssd_lightning.errors import UserError

# albumentations asks PyPI for a newer release whenever it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

__all__ = ["UserError"]
