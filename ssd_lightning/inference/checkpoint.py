"""The format of `best.ckpt`, which holds one detector with all that it needs and is safe to open."""

import io
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor, nn

from ssd_lightning.config import Config, build, targets, without
from ssd_lightning.errors import UserError
from ssd_lightning.files import digest, replacing
from ssd_lightning.model import Anchors, MultiScaleHead

if TYPE_CHECKING:  # which imports timm, and a detector whose graph is cached starts without that
    from ssd_lightning.model import Backbone

FORMAT = 2
_READABLE = (1, FORMAT)  # format 1 has no `trained_on` or `default_caps`
ORDINARY_CAPS = {"candidates": 3000, "top": 200}  # the defaults of NMS
_FOR_EVALUATION = ("data", "backbone", "head", "anchors", "matcher", "coder", "loss", "nms")
_PACKAGES = ("ssd_lightning.model", "ssd_lightning.training")


@dataclass
class ModelMetadata:
    """Everything in a detector's file other than its weights.

    Attributes:
        config: The run's config, which has the anchors and the input size.
        categories: The user's id for each class name, in the order of the labels.
        score: The threshold that suits viewing: the one with the best F1 in validation.
        held_out: The hashes of its validation images, if they came out of the training split.
        trained_on: The hashes of the images that it, or a checkpoint that it descends from, was trained on.
        default_caps: The `nms.candidates` and `nms.top` that its data called for. A cap in `config` that differs
            from these was chosen by the user.
    """

    config: Config
    categories: dict[str, int]
    score: float
    held_out: list[int] = field(default_factory=list, kw_only=True)
    trained_on: list[int] = field(default_factory=list, kw_only=True)
    default_caps: dict[str, int] = field(default_factory=ORDINARY_CAPS.copy, kw_only=True)

    def for_evaluation(self) -> Config:
        """Returns the config without what only training reads, and with nothing to download."""
        config = {key: self.config[key] for key in (*_FOR_EVALUATION, "seed")}
        return without(config, "data.download", "data.archives", "data.keep_aspect")

    def validate(self, file: Path, version: object, trust: bool) -> None:
        """Raises a `UserError` if the file is unreadable, or is not trusted and names a foreign class or model."""
        if version not in _READABLE:
            raise UserError(
                f"{file} has format {version}, and this version reads up to {FORMAT}: upgrade ssd_lightning."
            )
        complete = isinstance(self.config, dict) and isinstance(self.categories, dict) and "seed" in self.config
        if not (complete and all(isinstance(self.config.get(key), dict) for key in (*_FOR_EVALUATION, "trainer"))):
            raise damaged_error(file)
        if (foreign := self.foreign_code()) and not trust:
            raise UserError(
                f"{file} would run {foreign[0]}, which is not part of ssd_lightning: "
                "if you trust it, add trust=true (trust=True in Python)."
            )

    def foreign_code(self) -> list[str]:
        """Returns the classes and models that it names which are neither this package's nor timm's own."""
        parts = self.for_evaluation()
        classes = [target for key, target in targets(parts) if not _is_component(key, target)]
        return classes + [name for key in _FOR_EVALUATION if ":" in (name := str(parts[key].get("name")))]


@dataclass
class Checkpoint(ModelMetadata):
    """A detector's weights with their metadata."""

    epoch: int
    head: dict[str, Tensor]
    backbone: dict[str, Tensor] | str  # its weights, or the checksum of a frozen one from the hub

    def save(self, path: Path) -> None:
        save({"ssd_lightning": FORMAT, **vars(self)}, path)

    @classmethod
    def load(cls, file: Path, trust: bool = False) -> "Checkpoint":
        """Loads a checkpoint of this package, or the weights of one of torchvision's SSDs."""
        if file.suffix.lower() == ".onnx":
            raise UserError(f"{file} is exported, so it can only predict and be scored: name its run's best.ckpt.")
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
            if "ssd_lightning" not in content:
                from ssd_lightning.inference.torchvision_weights import convert_state_dict

                content = {"ssd_lightning": FORMAT} | convert_state_dict(content)
            version = content["ssd_lightning"]
            checkpoint = cls(**without(content, "ssd_lightning")) if version in _READABLE else cls({}, {}, 0, 0, {}, "")
        except Exception:  # a damaged pickle can raise anything
            raise damaged_error(file) from None
        checkpoint.validate(file, version, trust)
        return checkpoint

    def network_digest(self) -> str:
        """Returns a hash of the config and the weights, which together decide what the network computes."""
        stored_backbone = {} if isinstance(self.backbone, str) else self.backbone
        hasher = xxhash.xxh3_128(digest(self.for_evaluation(), list(stored_backbone) or self.backbone).encode())
        for tensor in (*self.head.values(), *stored_backbone.values()):
            hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return hasher.hexdigest()

    def built_backbone(self, config: Config) -> "Backbone":
        """Returns the backbone with its weights. `config` is `for_evaluation()`, perhaps with changes."""
        stored = not isinstance(self.backbone, str)
        given = {"pretrained": False} if stored and "pretrained" in config["backbone"] else {}
        backbone = build(config["backbone"], "backbone", size=config["data"]["size"], **given)
        if not isinstance(self.backbone, str):
            self.fill(backbone, self.backbone)
        elif backbone.checksum() != self.backbone:
            raise UserError("The hub's weights for this checkpoint's backbone have changed: restore them, or retrain.")
        return backbone

    def fill(self, part: nn.Module, weights: dict[str, Tensor]) -> None:
        """Loads some of the checkpoint's weights into a backbone or a head."""
        try:
            part.load_state_dict(weights)
        except RuntimeError:
            size = self.config["data"]["size"]
            raise UserError(
                f"The checkpoint's weights do not fit at this data.size: it was trained at {size}. "
                "If the size is the same, a class of your own has changed its layers since."
            ) from None


def anchors_of(config: Config) -> Anchors:
    """Returns the anchors that a config describes, with the grids that they have at its input size."""
    return build(config["anchors"], "anchors").for_input(config["data"]["size"])


def head_of(config: Config, backbone: "Backbone", classes: int) -> MultiScaleHead:
    """Returns the untrained head that a config describes."""
    anchors = anchors_of(config)
    design, coder, loss = (build(config[key], key) for key in ("head", "coder", "loss"))
    return MultiScaleHead(backbone.map_shapes, classes, anchors, design, coder, loss.background, loss.bias)


def damaged_error(file: Path) -> UserError:
    return UserError(f"{file} is damaged, or is not a detector of ours: name a run's best.ckpt.")


def save(content: Any, path: Path) -> None:
    """Saves with `torch.save`, and replaces the file only once the new one is complete."""
    buffer = io.BytesIO()  # torch would hide a full disk behind an error of its own
    torch.save(content, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def _is_component(key: str, target: str) -> bool:
    """Returns whether this is one of the package's components, at a key where a component belongs."""
    if key == "data" or key not in _FOR_EVALUATION:
        return (key, target) == ("data", "ssd_lightning.data.DetectionDataModule")
    package, _, name = target.rpartition(".")
    return package in _PACKAGES and name in pkgutil.resolve_name(package).__all__
