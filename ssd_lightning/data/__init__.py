"""Turns label files and images into batches: reading, checking, splitting, decoding and augmentation.

`DetectionDataModule` makes the loaders. Its `Catalog` holds each split as `Records`, which come from a reader in
`formats`. `TrainingSet` and `EvaluationSet` turn those records into batches.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
