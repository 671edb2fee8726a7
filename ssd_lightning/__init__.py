"""A research framework for single-shot detectors. Its parts are in `data`, `model`, `training` and `evaluation`."""

import os

import lazy_loader

# albumentations asks PyPI for a newer release whenever it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

# Here and in those packages a name is imported on first use, so that a command loads only the libraries it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
