"""Starts a training from a checkpoint, whose classes, anchors or head may differ from the training's."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass

import torch
from torch import Tensor, nn

from ssd_lightning.config import Config, build, without
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.errors import listing
from ssd_lightning.inference.checkpoint import Checkpoint, anchors_of
from ssd_lightning.model import Anchors, Backbone, MultiScaleHead
from ssd_lightning.model.pyramid import Pyramid
from ssd_lightning.settings import pair

_FREEZING_KEYS = ("frozen", "freeze_at")  # of a backbone; they change no prediction


def continues_training(checkpoint: Checkpoint, config: Config, data: DetectionDataModule) -> bool:
    """Returns whether the checkpoint itself competes for the best epoch of a training that starts from it.

    It does if it is the same detector, trains on its own data again, and has seen no validation image.
    """
    return (
        set(data.classes) == set(checkpoint.categories)
        and _architecture(config) == _architecture(checkpoint.config)
        and data.catalog.count_trained_on("train") > 0
        and data.catalog.count_trained_on("val") == 0
    )


def _architecture(config: Config) -> list[object]:
    """Returns the parts of a config that decide what some weights predict."""
    backbone = without(config["backbone"], *_FREEZING_KEYS)
    head = without(config["head"], "dropout", "input_dropout")
    if is_dataclass(design := build(head, "head")):  # which fills in the keys that a config leaves out
        head = vars(design) | head
    background = build(config["loss"], "loss").background
    return [
        backbone,
        head,
        anchors_of(config).boxes().tolist(),
        config["coder"],
        background,
        pair(config["data"]["size"]),
    ]


def backbone_from(checkpoint: Checkpoint, config: Config) -> tuple[Backbone, list[str]]:
    """Returns the backbone with the checkpoint's weights, and a description of the parts that were re-initialised."""
    new, old = config["backbone"], checkpoint.config["backbone"]
    same_size = config["data"]["size"] == checkpoint.config["data"]["size"]
    if without(new, *_FREEZING_KEYS) == without(old, *_FREEZING_KEYS) and same_size:
        backbone = checkpoint.built_backbone(config)
        missed = []
    else:
        backbone = build(new, "backbone", size=config["data"]["size"])
        if any(new.get(key) != old.get(key) for key in ("_target_", "name")):
            return backbone, ["the backbone"]
        if isinstance(checkpoint.backbone, str):  # the hub's weights, which a pretrained backbone has already
            return backbone, [] if backbone.pretrained else ["the backbone"]
        missed = _load_layers(backbone, checkpoint.backbone)
    backbone.from_hub &= isinstance(checkpoint.backbone, str)
    backbone.pretrained = True
    return backbone, [f"the backbone's {listing(missed, 3)}"] if missed else []


@torch.no_grad()
def load_head(checkpoint: Checkpoint, config: Config, head: MultiScaleHead, classes: Sequence[str]) -> list[str]:
    """Loads the checkpoint's weights that fit, and returns a description of the parts that keep their initial ones.

    Predictors fit if the checkpoint has a grid with all their default boxes, as it does before pruning. Outputs and
    classes go by name.
    """
    old_anchors, new_anchors = anchors_of(checkpoint.config), head.anchors.spec
    missed_layers = _load_layers(head.pyramid, _pyramid_weights(checkpoint, old_anchors, head))

    old_background = build(checkpoint.config["loss"], "loss").background
    old_columns = _columns(list(checkpoint.categories), old_background)
    new_columns = _columns(classes, head.background)
    # The logits of a softmax and those of sigmoids mean different things.
    shared_columns = [name for name in new_columns if name in old_columns] if old_background == head.background else []

    missed_grids: dict[str, list[str]] = {output: [] for output in head.widths}
    for level, (rows, columns) in enumerate(new_anchors.cells):
        old_level, old_shapes = _find_shapes(old_anchors, new_anchors, level)
        for output in head.widths:
            predictor = head.predictors(output)[level]
            stored = {}
            if old_shapes:
                stored = _under(checkpoint.head, f"{head.predictors_path(output)}.{old_level}.")
                stored = _select_shapes(stored, predictor, old_anchors.ks[old_level], old_shapes)
            if output == "class":
                stored = _reorder_classes(stored, predictor, old_columns, new_columns) if shared_columns else {}
            elif output == "box" and config["coder"] != checkpoint.config["coder"]:
                stored = {}
            if _load_layers(predictor, stored):
                missed_grids[output].append(f"{rows}x{columns}")

    parts = [f"{len(missed_layers)} layers of the pyramid"] if missed_layers else []
    parts += [f"the {output} predictors of {listing(grids, 8)}" for output, grids in missed_grids.items() if grids]
    new_classes = [name for name in classes if name not in shared_columns]
    if new_classes and len(missed_grids["class"]) < len(new_anchors.cells):
        parts.append(f"the scores of {listing(new_classes)}")
    return parts


def _columns(classes: Sequence[str], background: bool) -> list[str | None]:
    """Returns the class of each logit, with None for the background."""
    return [None, *classes] if background else [*classes]


def _pyramid_weights(checkpoint: Checkpoint, old_anchors: Anchors, head: MultiScaleHead) -> dict[str, Tensor]:
    """Returns the checkpoint's pyramid. If the head lacks some of its grids, the layers get their new indices."""
    stored = _under(checkpoint.head, "pyramid.")
    old_grids, new_grids, pyramid = old_anchors.cells, head.anchors.spec.cells, head.pyramid
    if not set(new_grids) < set(old_grids):
        return stored
    with torch.device("meta"):
        old_outputs = Pyramid(pyramid.map_shapes, old_grids, head.design).output_cells
    lists = {"layers": (old_outputs, pyramid.output_cells)}
    for name, child in pyramid.neck.named_children():
        if isinstance(child, nn.ModuleList) and len(child) == len(new_grids):  # it has an entry for each level
            lists[f"neck.{name}"] = old_grids, new_grids
    weights = {key: tensor for key, tensor in stored.items() if not key.startswith(tuple(f"{name}." for name in lists))}
    for name, (old, new) in lists.items():
        for index, cells in enumerate(new):
            if cells in old:
                own = _under(stored, f"{name}.{old.index(cells)}.")
                weights |= {f"{name}.{index}.{key}": tensor for key, tensor in own.items()}
    return weights


def _find_shapes(old: Anchors, new: Anchors, level: int) -> tuple[int, list[int]]:
    """Returns the first level of `old` with all the default boxes of this level of `new`, and their indices in a cell.

    There are no indices if there is no such level.
    """
    for old_level, cells in enumerate(old.cells):
        same = new.shapes(level)[:, None].isclose(old.shapes(old_level), rtol=1e-3).all(dim=2)  # [new k, old k]
        if cells == new.cells[level] and same.any(dim=1).all():
            in_place = torch.eye(*same.shape)  # among equal shapes, each keeps its own predictor
            return old_level, (same * (1 + in_place)).argmax(dim=1).tolist()
    return 0, []


def _select_shapes(stored: dict[str, Tensor], predictor: nn.Module, old_k: int, shapes: list[int]) -> dict[str, Tensor]:
    """Returns a predictor's stored tensors, with only these shapes' outputs in its last layer."""
    last_layer = _last_layer(predictor)
    return {
        key: tensor.unflatten(0, (old_k, -1))[shapes].flatten(0, 1)
        if _layer_of(key) == last_layer and tensor.ndim and len(tensor) % old_k == 0
        else tensor
        for key, tensor in stored.items()
    }


def _reorder_classes(
    stored: dict[str, Tensor], predictor: nn.Module, old_columns: list[str | None], new_columns: list[str | None]
) -> dict[str, Tensor]:
    """Returns a class predictor's stored tensors, with the outputs of its last layer moved to their new columns."""
    last_layer = _last_layer(predictor)
    shared = [name for name in new_columns if name in old_columns]
    old_idxs = [old_columns.index(name) for name in shared]
    new_idxs = [new_columns.index(name) for name in shared]
    result = {key: tensor for key, tensor in stored.items() if _layer_of(key) != last_layer}
    for key, initial in predictor.state_dict().items():
        if key in stored and key not in result and stored[key].shape[1:] == initial.shape[1:]:
            result[key] = initial.clone()
            old_per_box = stored[key].to(initial.dtype).unflatten(0, (-1, len(old_columns)))
            result[key].unflatten(0, (-1, len(new_columns)))[:, new_idxs] = old_per_box[:, old_idxs]
    return result


def _load_layers(module: nn.Module, stored: Mapping[str, Tensor]) -> list[str]:
    """Loads each layer whose tensors all fit, and returns the names of the others."""
    current = module.state_dict()
    missed = {_layer_of(key) for key in current if key not in stored or stored[key].shape != current[key].shape}
    module.load_state_dict({key: stored[key] for key in current if _layer_of(key) not in missed}, strict=False)
    return sorted(missed)


def _last_layer(predictor: nn.Module) -> str:
    """Returns the name of the layer that gives a predictor's outputs."""
    name, _ = list(predictor.named_modules())[-1]
    return name


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _under(stored: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
