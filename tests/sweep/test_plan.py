from itertools import product

import pytest

from ssd_lightning import UserError
from ssd_lightning.config import merged
from ssd_lightning.sweep.devices import Machine, visible_gpus
from ssd_lightning.sweep.plan import plan

BASE = {
    "backbone": {"frozen": True},
    "anchors": {"k": 1},
    "optimizer": {"lr": 0.1, "momentum": 0.9},
    "nms": {"iou": 0.45},
    "trainer": {"precision": "bf16-mixed"},
    "seed": 0,
}


def over_k(count, **changes):
    return [merged(BASE, changes | {"anchors": {"k": k}}) for k in range(count)]


def test_jobs_that_differ_only_in_nms_are_one_training():
    configs = [merged(BASE, {"anchors": {"k": k}, "nms": {"iou": iou}}) for k, iou in product((1, 3), (0.45, 0.6))]
    assert plan(configs, 16) == [[[0, 1], [2, 3]]]


@pytest.mark.parametrize(
    ("change", "groups"),
    [({"optimizer": {"lr": 1}}, 1), ({"optimizer": {"momentum": 0}}, 2), ({"seed": 1}, 2), ({"unheard_of": 1}, 2)],
)
def test_only_keys_on_the_allow_list_may_differ_in_a_group(change, groups):
    assert len(plan([BASE, merged(BASE, change)], 16)) == groups


@pytest.mark.parametrize(
    "change",
    [{"backbone": {"frozen": False}}, {"trainer": {"precision": "16-mixed"}}, {"trainer": {"callbacks": ["stop"]}}],
)
def test_what_would_couple_the_members_is_not_grouped(change):
    assert plan(over_k(2, **change), 16) == [[[0]], [[1]]]


@pytest.mark.parametrize(
    ("trainer", "largest", "sizes"),
    [
        ({"accelerator": "cuda"}, 16, [4, 3, 3]),
        ({"accelerator": "cuda"}, 2, [2] * 5),
        ({"accelerator": "cuda", "precision": "16-mixed"}, 16, [1] * 10),
        ({"accelerator": "cpu"}, 16, [1] * 10),
    ],
)
def test_up_to_four_trained_backbones_share_a_loader_on_a_gpu(trainer, largest, sizes):
    assert [len(group) for group in plan(over_k(10, backbone={"frozen": False}, trainer=trainer), largest)] == sizes


def test_a_group_that_is_too_large_is_split_evenly():
    assert [len(group) for group in plan(over_k(17), 16)] == [9, 8]


@pytest.mark.parametrize(
    ("gpus", "sizes"), [(1, [12]), (2, [6, 6]), (3, [4, 4, 4]), (8, [2, 2, 2, 2, 1, 1, 1, 1]), (16, [1] * 12)]
)
def test_groups_are_split_until_no_gpu_is_idle(gpus, sizes):
    groups = plan(over_k(12), 16, lambda config: gpus)
    assert [len(group) for group in groups] == sizes
    assert sorted(job for group in groups for [job] in group) == list(range(12))


def test_the_last_round_leaves_no_gpu_idle_either():
    assert [len(group) for group in plan(over_k(40), 16, lambda config: 2)] == [10] * 4


def test_gpus_stay_inside_the_users_visible_devices():
    assert visible_gpus("5, GPU-8f3a,-1,2", 2) == ["5", "GPU-8f3a"]
    assert visible_gpus(None, 2) == ["0", "1"]


def test_auto_settings_are_settled_once():
    settled = Machine("cuda", ("4", "6")).resolve_auto({"accelerator": "gpu", "devices": "auto", "precision": 32})
    assert settled == {"accelerator": "cuda", "devices": 2, "precision": "32-true"}
    with pytest.raises(UserError, match=r"trainer\.devices=3 is more than the 2 GPUs"):
        Machine("cuda", ("4", "6")).resolve_auto({"devices": 3})
