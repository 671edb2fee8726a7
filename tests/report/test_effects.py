from itertools import product

import numpy as np
import pytest

from ssd_lightning.evaluation.noise import Noise, Replicates
from ssd_lightning.files import write_json
from ssd_lightning.report.plots.effects import effect_plots
from ssd_lightning.report.study import Study
from ssd_lightning.runs.folder import Run
from tests.report.conftest import DETAILS, TRAINING


def study_of(folder, scores, **options):
    """A study from each variant's settings and score. The resamples spread by 0.002, and two seeds by 0.002."""
    rng, names = np.random.default_rng(0), []
    for (settings, score), seed in product(scores, (0, 1)):
        names.append(str(len(names)))
        run = Run(folder / names[-1], names[-1], folder.name, settings | {"seed": seed}, "finished")
        run.write_config(settings | {"seed": seed, "data": {"val": "val"}} | TRAINING)
        run.write_metrics({"val/map": score + 0.002 * (seed - 0.5)})
        run.write_environment({})
        resampled = rng.normal(score, 0.002, 500).tolist()
        evidence = {"monitor": "val/map", "images": 500, "split": "", "latency": None, "resampled": resampled}
        write_json(run.folder / "evidence.json", evidence | DETAILS)
        run.save()
    write_json(folder / "sweep.json", {"runs": names})
    return Study([folder], **options)


def sizes(study):
    return {effect.name: round(effect.difference.size, 6) for effect in study.effects}


def test_effects_that_add_up_are_sharper_than_two_rows_and_do_not_interact(tmp_path):
    grid = [({"a": a, "b": b, "c": c}, 0.3 + 0.01 * a + 0.1 * b) for a, b, c in product((0, 1), (0, 1, 2), (0, 1))]
    study = study_of(tmp_path, grid, baseline=11)
    assert sizes(study) == {"a=1 over a=0": 0.01, "b=1 over b=0": 0.1, "b=2 over b=0": 0.2, "c=1 over c=0": 0}
    assert study.effects[0].difference.margin < 0.5 * min(each.margin for each in study.differences.values())
    assert "a=1 over a=0: +1.0 points, from +0.8 to +1.2." in study.conclusion
    assert "interact" not in study.conclusion
    heat_maps = [plot["data"][0] for plot in effect_plots(study).values() if plot["data"][0]["type"] == "heatmap"]
    assert len(heat_maps) == 3
    assert [(each["zmin"], each["zmax"]) for each in heat_maps] == [pytest.approx((0.3, 0.51))] * 3


def test_an_interaction_is_named(tmp_path):
    study = study_of(tmp_path, [({"a": a, "b": b}, 0.3 + 0.05 * a * b) for a, b in product((0, 1), (0, 1))])
    assert "a=1 over a=0 gives +0.0 points with b=0, but +5.0 points with b=1." in study.conclusion


def test_a_missing_variant_does_not_bias_an_effect(tmp_path):
    grid = [({"a": a, "b": b}, 0.1 + 0.01 * a + 0.3 * b) for a, b in product((0, 1), (0, 1, 2)) if (a, b) != (1, 2)]
    assert sizes(study_of(tmp_path, grid))["a=1 over a=0"] == 0.01


def test_keys_that_were_swept_in_pairs_have_one_effect(tmp_path):
    grid = [({"size": size, "lr": 10 * size, "k": k}, 0.1 * size + 0.01 * k) for size, k in product((1, 2), (1, 4))]
    assert sizes(study_of(tmp_path, grid)) == {"size=2 lr=20 over size=1 lr=10": 0.1, "k=4 over k=1": 0.03}


def test_a_paired_key_may_repeat_a_value(tmp_path):
    study = study_of(tmp_path, [({"size": size, "lr": lr}, 0.1 * size) for size, lr in ((1, 3), (2, 3), (3, 2))])
    assert sizes(study) == {"size=2 lr=3 over size=1 lr=3": 0.1, "size=3 lr=2 over size=1 lr=3": 0.2}


def test_heads_on_one_backbone_do_not_average_its_luck_away():
    def margin(heads, joint):
        terms = [
            (
                (2 * size - 1) / heads,
                Replicates({0: 0.5}, np.zeros(500), (size, head), joint_backbone=joint and (size,)),
            )
            for size, head in product((0, 1), range(heads))
        ]
        return Noise([variant for _, variant in terms], 500).of_contrast(terms).margin()

    assert margin(9, joint=True) == pytest.approx(margin(1, joint=None)) == pytest.approx(3 * margin(9, joint=None))


def test_a_key_that_one_choice_does_not_read_is_averaged_over_or_held_at_the_baselines(tmp_path):
    variants = [({"m": "ssd", "t": 4}, 0.3), ({"m": "ssd", "t": 5}, 0.2), ({"m": "atss"}, 0.5)]
    assert sizes(study_of(tmp_path, variants)) == {"m=atss over m=ssd": 0.25, "t=5 over t=4": -0.1}
    assert sizes(Study([tmp_path], baseline=3)) == {"m=atss over m=ssd": 0.3, "t=4 over t=5": 0.1}
