from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ssd_lightning import UserError
from ssd_lightning.boxes import centres, sizes
from ssd_lightning.model import (
    SSDVGG16,
    Anchors,
    DepthwiseHead,
    FusedHead,
    MapShape,
    MultiScaleHead,
    PlainHead,
    SSDCoder,
    SSDLiteMobileNet,
    TimmBackbone,
    TutorialHead,
)
from ssd_lightning.model.dropout import Dropout

DESIGNS = [PlainHead([8]), DepthwiseHead([8]), TutorialHead(8), FusedHead(8), FusedHead(8, residual_blocks=1)]
SIDES = st.integers(1, 20)


def head_for(maps, anchors, design):
    return MultiScaleHead(maps, 3, anchors, design, SSDCoder(), background=True).eval()


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: type(design).__name__)
@given(grids=st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=4), k=st.integers(1, 7), rows=SIDES, columns=SIDES)
def test_a_head_fits_any_grids_k_and_maps(design, grids, k, rows, columns):
    anchors = Anchors(sorted(grids, key=lambda grid: -grid[0] * grid[1]), k)
    maps = [MapShape(4, (2 * rows, 2 * columns)), MapShape(6, (rows, columns))]
    found = head_for(maps, anchors, design)({i: torch.rand(2, s.channels, *s.cells) for i, s in enumerate(maps)})
    assert found.scores.shape == (2, k * sum(rows * columns for rows, columns in grids), 3)
    assert found.boxes.shape[1] == len(anchors.boxes())


def test_outputs_and_default_boxes_are_in_the_same_order():
    head = head_for([MapShape(1, (4, 5))], Anchors([(4, 5)], k=3, zoom=1), PlainHead(kernel=1))
    for conv, channel in ((head.classify[0], 1 * 4 + 2), (head.locate[0], 1 * 4 + 3)):  # the second box of a cell
        nn.init.zeros_(conv.weight).data[channel] = 9
    map_ = torch.zeros(1, 1, 4, 5)
    map_[0, 0, 1, 3] = 1
    found = head({0: map_})
    [[box, column]] = found.logits[0].nonzero().tolist()
    assert (column, found.offsets[0].nonzero().tolist()) == (2, [[box, 3]])
    assert centres(head.anchors.boxes[box]).tolist() == pytest.approx([3.5 / 5, 1.5 / 4])
    assert sizes(head.anchors.boxes[box]).tolist() == pytest.approx([2**0.5 / 5, 2**-0.5 / 4])


@pytest.mark.parametrize("size", [96, (100, 150)])
@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "test_vit",
        "swin_tiny_patch4_window7_224",
        "sam2_hiera_tiny",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("vgg16", "convnext_tiny", "mobilenetv2_100", "vit_small_patch14_dinov2", "efficientnet_b0")
        ),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("hiera_tiny_224", "hrnet_w18_small", "dla34")),
    ],
)
def test_any_backbone_and_size_work_with_no_other_change(name, size):
    backbone = TimmBackbone(name, pretrained=False, size=size)
    maps = backbone(torch.zeros(2, 3, *backbone.size, dtype=torch.uint8))
    assert head_for(backbone.map_shapes, Anchors(), FusedHead(8))(maps).logits.shape == (2, 4 * (400 + 100 + 25), 4)
    rows, columns = backbone.map_shapes[0].cells
    assert (columns > rows) == (backbone.size[1] > backbone.size[0])


def test_a_transformer_gives_its_last_block_and_the_one_at_two_thirds():
    backbone, images = TimmBackbone(size=56), torch.randint(256, (3, 3, 56, 56), dtype=torch.uint8)
    published = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=56)
    blocks = published.get_intermediate_layers((images - backbone.mean) / backbone.std, [7, 11], True, norm=True)
    torch.testing.assert_close(backbone(images)[0], torch.cat(blocks, dim=1), atol=1e-4, rtol=1e-4)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(9, 101, 7, 15)
    dropped = Dropout(0.25)(ones)
    assert ((dropped == 0).float().mean(), dropped.mean()) == pytest.approx((0.25, 1), abs=0.01)
    assert Dropout(0.25).eval()(ones).equal(ones)


def test_a_frozen_backbone_stays_in_eval_mode():
    backbone = TimmBackbone("test_resnet", pretrained=False, size=32).train()
    assert not any(layer.training for layer in backbone.modules())
    assert not any(parameter.requires_grad for parameter in backbone.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("resnett34", {}, "did you mean resnet34"),
        ("resnet18.a1_in1", {}, r"no weights called 'a1_in1': did you mean resnet18\.a1_in1k"),
        ("resnet200", {"pretrained": True}, "has no published weights"),
        ("test_resnet", {"layers": [5]}, "layers should be among the 5 stages or blocks"),
        ("nest_tiny", {"size": (64, 96)}, r"does not suit nest_tiny \(.*square inputs\): it was made for 224"),
    ],
)
def test_a_backbone_that_cannot_be_built_is_told_the_true_cause(name, settings, said):
    with pytest.raises(UserError, match=said):
        TimmBackbone(name, **{"pretrained": False} | settings)


def test_ssdlites_mobilenet_computes_what_the_published_weights_do():
    backbone, images = SSDLiteMobileNet(size=96).eval(), torch.rand(1, 3, 96, 96)
    published = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).eval()
    torch.testing.assert_close([*backbone.body(images)][1], published.forward_features(images), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_vgg_takes_every_fourth_unit_of_the_published_classifier():
    body, published = SSDVGG16(size=64).body, timm.create_model("vgg16.tv_in1k", pretrained=True)
    assert body.features[28].weight.equal(published.features[28].weight)
    assert body.fc6.weight[2, 5, 1, 2] == published.pre_logits.fc1.weight[8, 5, 3, 6]
    assert body.fc7.weight[2, 5] == published.pre_logits.fc2.weight[8, 20]


def timm_backbone(name, **settings):
    return partial(TimmBackbone, name, **settings)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(timm_backbone("test_resnet"), id="list"),
        pytest.param(timm_backbone("test_resnet", layers=[3, 1, 2]), id="chosen-layers"),
        pytest.param(timm_backbone("test_efficientnet"), id="efficientnet"),
        pytest.param(timm_backbone("mobilenetv3_small_050"), id="mobilenet"),
        pytest.param(timm_backbone("pit_ti_224"), id="hooks"),
        pytest.param(SSDLiteMobileNet, id="ssdlite"),
        pytest.param(timm_backbone("sam2_hiera_tiny"), id="getter", marks=pytest.mark.slow),
        pytest.param(timm_backbone("xception41"), id="flattened-hooks", marks=pytest.mark.slow),
        pytest.param(SSDVGG16, id="vgg", marks=pytest.mark.slow),
    ],
)
def test_a_backbone_runs_and_counts_only_the_stages_that_a_map_needs(build):
    backbone, images = build(pretrained=False, frozen=False, size=64).eval(), torch.randint(256, (2, 3, 64, 64))
    every, ran = backbone(images), set()
    for layer in backbone.modules():
        layer.register_forward_pre_hook(lambda layer, _: ran.update(layer.parameters(recurse=False)))
    for index in list(every)[:-1]:
        ran.clear()
        backbone.zero_grad()
        [(place, map_)] = backbone(images, {index}).items()
        assert place == index
        assert map_.equal(every[index])
        map_.sum().backward()
        learning = {parameter for parameter in backbone.parameters() if parameter.grad is not None}
        assert ran <= learning == set(backbone.parameters_for({index})) < set(backbone.parameters())


def test_a_frozen_backbone_that_caches_its_attention_biases_uses_those_that_are_loaded():
    trained = TimmBackbone("efficientvit_m0", pretrained=False, frozen=False, size=64)
    for name, parameter in trained.named_parameters():
        if name.endswith(("attention_biases", "bn.weight")):
            nn.init.uniform_(parameter)
    loaded, images = TimmBackbone("efficientvit_m0", pretrained=False, size=64), torch.randint(256, (1, 3, 64, 64))
    loaded.load_state_dict(trained.state_dict())
    with torch.no_grad():
        assert loaded(images)[0].equal(trained.eval()(images)[0])
