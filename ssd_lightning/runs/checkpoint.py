"""`best.ckpt`: one detector with all that it needs, in a file that is safe to open."""

import io
import pkgutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ssd_lightning.errors import UserError
from ssd_lightning.files import replacing
from ssd_lightning.runs.config import Config, build, is_ours, targets, without

if TYPE_CHECKING:
    from ssd_lightning.model import Backbone

FORMAT = 1
_FOR_TRAINING = ("augment", "optimizer", "schedule", "ema", "logger", "monitor", "trainer", "checkpoint", "trust")
_PACKAGES = ("ssd_lightning.data", "ssd_lightning.model", "ssd_lightning.training")


@dataclass
class Checkpoint:
    config: Config  # the run's, which has the anchors and the input size
    categories: dict[str, int]  # the user's id for each class name, in the order of the labels
    epoch: int
    head: dict[str, Tensor]
    backbone: dict[str, Tensor] | str  # its weights, or the checksum of a frozen one from the hub
    score: float = 0.5  # the threshold that suits viewing: the one with the best F1 in validation

    def save(self, path: Path) -> None:
        save({"ssd_lightning": FORMAT, **vars(self)}, path)

    @classmethod
    def load(cls, file: Path, trust: bool = False) -> "Checkpoint":
        """Unless it is trusted, it may name only our own components."""
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
            version, checkpoint = content["ssd_lightning"], content
            if version == FORMAT:
                checkpoint = cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
        except Exception:  # a damaged pickle can raise anything
            raise UserError(f"{file} is damaged, or is not a detector of ours: name a run's best.ckpt.") from None
        if version != FORMAT:
            raise UserError(f"{file} has format {version}, and this version reads {FORMAT}: upgrade ssd_lightning.")
        for target in [] if trust else targets(checkpoint.for_evaluation()).values():
            if not _is_component(target):
                raise UserError(f"{file} would run {target}, which is not ours: if you trust it, add trust=true.")
        return checkpoint

    def for_evaluation(self) -> Config:
        """The config without what only training reads."""
        return without(self.config, *_FOR_TRAINING)

    def built_backbone(self, config: Config) -> "Backbone":
        """With its weights. `config` is `for_evaluation()`, perhaps with changes."""
        stored = not isinstance(self.backbone, str)
        given = {"pretrained": False} if stored and "pretrained" in config["backbone"] else {}
        backbone = build(config["backbone"], "backbone", size=config["data"]["size"], **given)
        if not isinstance(self.backbone, str):
            self.fill(backbone, self.backbone)
        elif backbone.checksum() != self.backbone:
            raise UserError("The hub's weights for this checkpoint's backbone have changed: restore them, or retrain.")
        return backbone

    def fill(self, part: nn.Module, weights: dict[str, Tensor]) -> None:
        try:
            part.load_state_dict(weights)
        except RuntimeError:
            size = self.config["data"]["size"]
            raise UserError(
                f"The checkpoint's weights do not fit at this data.size: it was trained at {size}."
            ) from None


def locate(source: object) -> Path:
    """The file that `checkpoint=` names: itself, or a run's `best.ckpt`."""
    path = Path(str(source)).expanduser().resolve()
    file = path / "best.ckpt" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There is no checkpoint at {file}: name one run's folder, or a best.ckpt file.")
    return file


def save(content: Any, path: Path) -> None:
    buffer = io.BytesIO()  # torch would hide a full disk behind an error of its own
    torch.save(content, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def _is_component(target: str) -> bool:
    package, _, name = target.rpartition(".")
    exported = pkgutil.resolve_name(package).__all__ if package in _PACKAGES else []
    return name in exported and is_ours(pkgutil.resolve_name(target))
