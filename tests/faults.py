"""A user's own classes, for `_target_`."""

from ssd_lightning.training import SSDMatcher


class PlainMatcher(SSDMatcher):
    pass
