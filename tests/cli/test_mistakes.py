import subprocess
import sys
from pathlib import Path

import pytest

from ssd_lightning.cli.help import COMMANDS
from tests.helpers import TINY, snapshot, voc_object, write_voc


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.root=nowhere", "nowhere does not exist: point it at"),
        ("data.root=empty", "has no labels in a known format"),
        ("data.root=broken", "bad.xml cannot be read as XML"),
        ("data.train=trian", "data.train=trian is not a split"),
        ("data=voc0712", "VOCdevkit does not exist"),
        ("anchors.grid=[4]", "anchors.grid is not a setting that anything here reads: did you mean anchors.grids?"),
        ("anchor.k=3", "did you mean anchors.k?"),
        ("+trainer.max_epoch=3", "did you mean trainer.max_epochs?"),
        ("backbone.size=3", "backbone.size is not a setting"),
        ("anchors.k=0", "anchors.k should be greater than 0, not 0."),
        ("anchors.k=many", "anchors.k should be a valid integer, not 'many'."),
        ("anchors.k=1,3", "anchors.k has several values: add -m"),
        ("anchors.grids=[4", "anchors.grids=[4 cannot be parsed"),
        ("anchors.k", "write it as KEY=VALUE"),
        ("matcher.threshold=1.5", "matcher.threshold should be less than or equal to 1, not 1.5."),
        ("matcher=atts", "matcher=atts is not a choice: did you mean atss?"),
        ("experiment=ssd3000", "did you mean ssd300?"),
        ("matcher._target_=no.such.Thing", "matcher._target_=no.such.Thing cannot be imported"),
        ("backbone.name=resnet19", "backbone.name 'resnet19' is not a timm model"),
        ("optimizer.backbone_rate=0.1", "add backbone.frozen=false"),
        ("-m data.cache_gb=0,40", "data.cache_gb never changes a result"),
        ("augment.maps.flip.p=2", "augment.maps.flip.p should be"),
        ("optimizer.lr=-1", "optimizer.lr should be greater than 0"),
        ("ema=1", "ema should be less than 1"),
        ("seed=-1", "seed should be"),
        ("monitor=val/loss", "cannot rank variants"),
        ("trainer.max_epochs=0", "trainer.max_epochs"),
        ("trainer.precision=8", "trainer.precision should be"),
        ("trainer.gradient_clip_val=much", "gradient_clip_val"),
        ("trainer.devices=3", "devices"),
        ("-m anchors.k=1,3,0", "anchors.k should be greater than 0"),
        ("-m anchors.k=1,0 hydra/launcher=basic", "anchors.k should be greater than 0"),
        ("logger=wandb logger.project=team/project", "logger.project is refused by W&B"),
        ("-m data.seed=0,1", "data.seed has no effect beside a validation split"),
        ("-m seed=range(0,1000000000) anchors.k=1,2", "past the limit of 5,000 variants"),
        ("data.size=100000", "data.size is past the limit of 4,096"),
        ("data.keep=[elipse]", "did you mean ellipse?"),
        ("data.download=true", "add data=voc07"),
        ("-m anchors.k=range(5,1)", "anchors.k=range(5,1) has no values, so nothing would run"),
        ("-m anchors.k=range(1,5,0)", "anchors.k=range(1,5,0) never ends"),
        ("-m anchors.zoom=range(1,nan)", "never ends"),
        ("-m anchors.zoom=interval(1,2)", "has no list of values for a grid"),
        ("-m anchors.zoom=interval(1,2) hydra/sweeper=basic", "has no list of values for a grid"),
        ("-m anchors.zoom=interval(2,1)", "write interval(LOW,HIGH)"),
        ("-m +hydra.sweeper.params={anchors.k:'range(5,1)'}", "has no values"),
        ("-m seed=shuffle(range(0,100000000000))", "past the limit of 5,000 variants"),
        ("-m matcher=glob(zz*)", "matches no choice"),
        ("-m anchors.k=glob(*)", "anchors.k is not one"),
        ("-m anchors.k=foo(1)", "Unknown function 'foo'"),
        ("-m dry_run=true,false", "dry_run is a setting of the whole command"),
        ("matcher=[ssd,atss]", "leave out the brackets"),
        ("data=./broken", "write data.root=./broken"),
        ("data.folds=5", "data.folds takes 5 runs: add -m"),
        ("-m data.folds=1", "data.folds should be greater than or equal to 2"),
        ("-m data.folds=1000", "data.folds should be less than or equal to 100"),
        ("-m data.folds=3 data.holdout=0.1", "data.holdout has no effect beside data.folds"),
        ("data.folds=3 data.fold=3", "data.fold should be from 0 to 2"),
        ("joint=maybe backbone.frozen=false", "joint should be true or false"),
        ("hydra/sweeper=race", "add -m"),
        ("-m hydra/sweeper=race hydra.sweeper.margin=2", "hydra.sweeper.margin should be"),
        ("-m hydra/sweeper=race joint=true backbone.frozen=false", "remove joint=true"),
        ("-m hydra/sweeper=race data.val=test", "name another data.val"),
        ("~seed", "The config has no seed"),
        ("~trainer", "The config has no trainer._target_"),
        ("trainer=3", "trainer is a section of the config"),
        ("-m nms.iou=0.5,1.5", "nms.iou should be"),
        ("-m data.root=broken,empty", "bad.xml"),
        ("-m matcher=atss matcher.threshold=0.4,0.5", "matcher.threshold is not a setting that anything here reads"),
        ("-m anchors.scales=[0.2,0.5] anchors.zoom=1,2", "anchors.zoom has no effect beside anchors.scales"),
    ],
)
def test_a_mistake_gets_one_sentence_and_changes_nothing(ssd, tmp_path, overrides, message):
    (tmp_path / "empty").mkdir()
    write_voc(tmp_path / "broken", {"a": voc_object((1, 1, 9, 9)), "bad": "<object>"})
    (tmp_path / "o").mkdir()
    (tmp_path / "o" / "results.csv").write_text("earlier")
    before = snapshot(tmp_path)
    [line] = ssd("train", *TINY, *overrides.split(), "out=o", status=2).err.splitlines()
    assert message in line
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("group", "content", "message"),
    [
        ("data", "path: pets\ntrain: images/train\nnames: {0: cat}", "describes a YOLO data set"),
        ("data", "rot: pets", "data.rot is not a setting that anything here reads: did you mean data.root?"),
        ("data", "- a", "holds no settings"),
        ("data", "", "holds no settings"),
        ("data", "a: [", "cannot be read as YAML"),
        ("data", "_target_: ssd_lightning.training.ATSSMatcher", "is a config of matcher, not of data"),
        ("experiment", "anchor: {k: 3}", "anchor, in your YAML file, is not a setting"),
    ],
)
def test_a_yaml_file_that_is_no_config_of_its_group_gets_a_sentence(ssd, group, content, message):
    Path("mine.yaml").write_text(content)
    [line] = ssd("train", *TINY, f"{group}=mine.yaml", "dry_run=true", status=2).err.splitlines()
    assert message in line


def test_a_users_own_files_are_not_overwritten(ssd, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "choose another out" in ssd("train", *TINY, "out=.", status=2).err
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("command", [[], ["--help"], ["eval", "-h"], *([command, "--help"] for command in COMMANDS)])
def test_help_fits_a_screen_and_shows_examples(ssd, command):
    lines = ssd(*command).out.splitlines()
    assert len(lines) <= 24
    assert any(line.startswith("  ssd ") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train anchors.grid=[4]", "did you mean anchors.grids?"),
        ("train -m matcher=ssd,atss matcher.cells=3 matcher.treshold=0.4,0.5", "matcher.treshold is not a setting"),
        ("train experiment=ssd300 trainer.max_epoch=1", "did you mean trainer.max_epochs?"),
        ("eval checkpoint=voc data.root=. nms.iuo=0.5", "nms.iuo is not a setting"),
        ("eval checkpoint=voc +data=voc07", "takes no choice of data"),
        ("anchors fitt=true", "did you mean fit?"),
        ("predict sourse=a.jpg", "did you mean source?"),
        ("export checkpont=run", "did you mean checkpoint?"),
    ],
)
def test_a_misspelt_key_is_refused_with_the_closest_one(ssd, arguments, message):
    assert message in ssd(*arguments.split(), status=2).err


def test_help_and_our_hydra_plugins_do_not_import_torch():
    modules = "ssd_lightning.cli.main, ssd_lightning.composition.composer, hydra_plugins.ssd_lightning_sweep"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
