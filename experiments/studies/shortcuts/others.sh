#!/usr/bin/env bash
# usage: others.sh VOC2007 OUT RACCOONS BCCD [KEY=VALUE ...]
raccoons=${3:?name the raccoons} bccd=${4:?name BCCD}
set -- "$1" "$2" "${@:5}"
source "$(dirname "$0")/../common.sh"

keys=(anchors.k=1,4 anchors.zoom=1.5,3 matcher.threshold=0.5,0.4 head.channels=64)
unfrozen=(backbone.name=mobilenetv2_100.ra_in1k data.size=128 backbone.frozen=false optimizer.backbone_rate=0.3)
unfrozen+=(augment=ssd augment.geometry.zoom_out.limit=1.5)
short_voc=(data.root="$root" data.train=trainval trainer.max_epochs=4 trainer.check_val_every_n_epoch=4)
resnet=(backbone.name=resnet18.a1_in1k data.size=160)

on_voc=("${keys[@]}" "${unfrozen[@]}" "${short_voc[@]}" data.fraction=0.2 'anchors.grids=[4,2],[8,4,2]')
train voc-joint "${on_voc[@]}" joint=true
train voc-full "${on_voc[@]}"

# Each whole sweep goes into its race's folder, where it trains what the race left out.
on_raccoons=("${keys[@]}" "${unfrozen[@]}" data.root="$raccoons" 'anchors.grids=[4],[4,2],[8,4,2]')
on_raccoons+=(trainer.max_epochs=10 trainer.check_val_every_n_epoch=5)
train raccoons "${on_raccoons[@]}" hydra/sweeper=race
train raccoons "${on_raccoons[@]}"
frozen=("${keys[@]}" "${resnet[@]}" "${short_voc[@]}" data.fraction=0.25 'anchors.grids=[5],[5,3],[10,5,3]')
train voc-frozen "${frozen[@]}" hydra/sweeper=race
train voc-frozen "${frozen[@]}"

start=("${resnet[@]}" head.channels=64 trainer.max_epochs=20 trainer.check_val_every_n_epoch=10)
train bccd-start "${start[@]}" data.root="$bccd"
train raccoons-start "${start[@]}" data.root="$raccoons" 'anchors.grids=[10,5,3]'
ssd promote "$out/voc-frozen" top=1 data.fraction=0.25 out="$out/voc-promoted"
for name in bccd raccoons; do
  ssd promote "$out/$name-start" trainer.check_val_every_n_epoch=5 out="$out/$name-promoted"
done
