"""Starting a training from a checkpoint, whose classes, anchors or head may be others."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ssd_lightning.config import Config, build, without
from ssd_lightning.errors import listing
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import Backbone, MultiScaleHead
from ssd_lightning.settings import pair


def is_same_detector(checkpoint: Checkpoint, config: Config, classes: Sequence[str]) -> bool:
    """Whether a training with this config and these classes starts with the checkpoint's own predictions."""

    def detector(settings: Config) -> list[object]:
        backbone = without(settings["backbone"], "frozen")
        head = without(settings["head"], "dropout", "input_dropout")
        background = build(settings["loss"], "loss").background
        return [backbone, head, settings["anchors"], settings["coder"], background, pair(settings["data"]["size"])]

    return set(classes) == set(checkpoint.categories) and detector(config) == detector(checkpoint.config)


def backbone_from(checkpoint: Checkpoint, config: Config) -> tuple[Backbone, list[str]]:
    """And what of it starts anew, in words."""
    ours, theirs = config["backbone"], checkpoint.config["backbone"]
    if (
        without(ours, "frozen") == without(theirs, "frozen")
        and config["data"]["size"] == checkpoint.config["data"]["size"]
    ):
        backbone, missed = checkpoint.built_backbone(config), []
    else:
        backbone = build(ours, "backbone", size=config["data"]["size"])
        if any(ours.get(key) != theirs.get(key) for key in ("_target_", "name")):
            return backbone, ["the backbone"]
        if isinstance(checkpoint.backbone, str):  # the hub's weights, which a pretrained one has already
            return backbone, [] if backbone.pretrained else ["the backbone"]
        missed = _load_layers(backbone, checkpoint.backbone, "")
    backbone.from_hub &= isinstance(checkpoint.backbone, str)
    backbone.pretrained = True
    return backbone, [f"the backbone's {listing(missed, 3)}"] if missed else []


@torch.no_grad()
def load_head(checkpoint: Checkpoint, config: Config, head: MultiScaleHead, classes: Sequence[str]) -> list[str]:
    """Gives what starts anew, in words. A grid's predictors fit if it has the boxes that it had; classes go by name."""
    old, new = build(checkpoint.config["anchors"], "anchors"), head.anchors.spec
    missed, grids = _load_layers(head.pyramid, checkpoint.head, "pyramid."), dict[str, list[str]]()
    names = [None] * build(checkpoint.config["loss"], "loss").background + list(checkpoint.categories)
    wanted = [None] * head.background + list(classes)
    shared = [name for name in wanted if name in names and (None in names) == head.background]
    for level, cells in enumerate(new.cells):
        same = [
            place
            for place, others in enumerate(old.cells)
            if (others, old.ks[place]) == (cells, new.ks[level]) and old.shapes(place).allclose(new.shapes(level), 1e-3)
        ]
        stored = {
            part: _under(checkpoint.head, f"{part}.{same[0]}.") if same else {} for part in ("classify", "locate")
        }
        if config["coder"] != checkpoint.config["coder"]:
            stored["locate"] = {}
        stored["classify"] = _by_name(stored["classify"], head.classify[level], names, wanted) if shared else {}
        for part, word in (("classify", "class"), ("locate", "box")):
            if _load_layers(getattr(head, part)[level], stored[part], ""):
                grids.setdefault(word, []).append("{}x{}".format(*cells))
    anew = [f"{len(missed)} layers of the pyramid"] if missed else []
    anew += [f"the {word} predictors of {listing(where, 8)}" for word, where in grids.items()]
    if (unknown := [name for name in classes if name not in shared]) and len(grids.get("class", ())) < len(new.cells):
        anew.append(f"the scores of {listing(unknown)}")
    return anew


def _by_name(
    stored: dict[str, Tensor], predictor: nn.Module, names: Sequence[str | None], wanted: Sequence[str | None]
) -> dict[str, Tensor]:
    """A class predictor's stored tensors, with the outputs of its last layer moved to the `wanted` classes' places."""
    last, shared = [*predictor.named_modules()][-1][0], [name for name in wanted if name in names]
    source, into = ([each.index(name) for name in shared] for each in (names, wanted))
    result = {key: tensor for key, tensor in stored.items() if key.rpartition(".")[0] != last}
    for key, ours in predictor.state_dict().items():
        if key in stored and key not in result and stored[key].shape[1:] == ours.shape[1:]:
            result[key] = ours.clone()
            result[key].unflatten(0, (-1, len(wanted)))[:, into] = stored[key].unflatten(0, (-1, len(names)))[:, source]
    return result


def _load_layers(module: nn.Module, stored: Mapping[str, Tensor], prefix: str) -> list[str]:
    """Loads each layer whose tensors all fit, and gives the names of the others."""
    ours, theirs = module.state_dict(), _under(stored, prefix)
    missed = {key.rpartition(".")[0] for key in ours if key not in theirs or theirs[key].shape != ours[key].shape}
    module.load_state_dict({key: theirs[key] for key in ours if key.rpartition(".")[0] not in missed}, strict=False)
    return sorted(missed)


def _under(stored: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
