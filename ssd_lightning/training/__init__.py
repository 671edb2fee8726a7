"""Matchers, losses, optimizers and the LightningModule."""

from ssd_lightning.training.losses import BCELoss, FocalLoss, Loss, LossTerms, MultiBoxLoss, QualityFocalLoss
from ssd_lightning.training.match import Match, Matcher
from ssd_lightning.training.matchers import ATSSMatcher, SSDMatcher, TaskAlignedMatcher
from ssd_lightning.training.member import Member, Recipe
from ssd_lightning.training.module import SSDModule
from ssd_lightning.training.optimizers import SGD, Adam, AdamW, Optimizer
from ssd_lightning.training.schedules import Cosine, OneCycle, Schedule, Steps

__all__ = [
    "SGD",
    "ATSSMatcher",
    "Adam",
    "AdamW",
    "BCELoss",
    "Cosine",
    "FocalLoss",
    "Loss",
    "LossTerms",
    "Match",
    "Matcher",
    "Member",
    "MultiBoxLoss",
    "OneCycle",
    "Optimizer",
    "QualityFocalLoss",
    "Recipe",
    "SSDMatcher",
    "SSDModule",
    "Schedule",
    "Steps",
    "TaskAlignedMatcher",
]
