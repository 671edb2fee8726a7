#!/usr/bin/env bash
# usage: run.sh BCCD OUT [KEY=VALUE ...]
source "$(dirname "$0")/../common.sh"

settings=(data.root="$root" 'anchors.grids=[5],[10,5],[20,10,5]' anchors.k=1,4 anchors.zoom=1.5,3)
small=(backbone.name=mobilenetv2_100.ra_in1k data.size=160 trainer.max_epochs=24 trainer.check_val_every_n_epoch=12)
on_images=(augment=ssd augment.geometry.zoom_out.limit=1.5)
unfrozen=("${small[@]}" "${on_images[@]}" backbone.frozen=false optimizer.backbone_rate=0.3)

train full "${settings[@]}" "${unfrozen[@]}"
train joint "${settings[@]}" "${unfrozen[@]}" joint=true
train race "${settings[@]}" "${unfrozen[@]}" matcher.threshold=0.5,0.4 hydra/sweeper=race
train frozen "${settings[@]}" "${small[@]}" "${on_images[@]}"
train cached "${settings[@]}" "${small[@]}"
ssd anchors -m "${settings[@]}" out="$out/labels"
ssd compare "$out"/{full,joint,frozen,cached,labels} out="$out/comparison"
