#!/usr/bin/env bash
# usage: run.sh DATA OUT [KEY=VALUE ...], where DATA holds bccd, voc2007-mini, raccoon and coco-mini
source "$(dirname "$0")/../common.sh"

# seeds NAME COUNT [KEY=VALUE ...] trains the same setting with COUNT seeds.
seeds() {
  ssd train -m data.workers=0 "${@:3}" seed="range($2)" logger=csv hydra.launcher.workers=1 out="$out/$1" "${more[@]}"
}

mobile=(backbone.name=mobilenetv4_conv_small.e2400_r224_in1k data.size=160 'anchors.grids=[10,5]')
dino=(data.size=140 'anchors.grids=[10,5]')
short=(head.channels=48 trainer.max_epochs=12 trainer.check_val_every_n_epoch=4)
unfrozen=(backbone.frozen=false optimizer.backbone_rate=0.3 augment=tutorial data.size=128 'anchors.grids=[8,4]'
  trainer.max_epochs=8)
bccd=(data.root="$root/bccd")
voc=(data.root="$root/voc2007-mini")
raccoon=(data.root="$root/raccoon")

# The allowance is fitted to these.
seeds fit/bccd 12 "${bccd[@]}" "${mobile[@]}" "${short[@]}"
seeds fit/bccd-more-validation 10 "${bccd[@]}" "${mobile[@]}" "${short[@]}" monitor=val/map \
  data.train=trainval data.val=null data.holdout=0.6
seeds fit/bccd-unfrozen 8 "${bccd[@]}" "${mobile[@]}" "${short[@]}" "${unfrozen[@]}"
seeds fit/voc 10 "${voc[@]}" "${dino[@]}" "${short[@]}"
seeds fit/bccd-three-epochs 10 "${bccd[@]}" "${mobile[@]}" "${short[@]}" trainer.max_epochs=3 trainer.check_val_every_n_epoch=3
seeds fit/bccd-forty-epochs 6 "${bccd[@]}" "${dino[@]}" "${short[@]}" monitor=val/map trainer.max_epochs=40

# It is checked on these: three other data sets, and a sweep whose variants hardly differ.
seeds check/raccoon 10 "${raccoon[@]}" "${mobile[@]}" "${short[@]}"
seeds check/raccoon-unfrozen 8 "${raccoon[@]}" "${mobile[@]}" "${short[@]}" "${unfrozen[@]}" monitor=val/map
seeds check/raccoon-more-validation 10 "${raccoon[@]}" "${mobile[@]}" "${short[@]}" monitor=val/map data.holdout=0.6
seeds check/coco 8 data.root="$root/coco-mini" "${dino[@]}" "${short[@]}" trainer.max_epochs=20 anchors.k=1
seeds check/bccd-channels 4 "${bccd[@]}" "${mobile[@]}" "${short[@]}" monitor=val/map head.channels=47,48,49,50
seeds check/shapes 8 "${mobile[@]}" "${short[@]}"

# Variants that do differ.
seeds gaps/grids 5 "${bccd[@]}" "${mobile[@]}" "${short[@]}" 'anchors.grids=[3],[5],[10,5]'

# One training under several NMS settings: two to fit that allowance to, and one to check it on.
nms=("${mobile[@]}" "${short[@]}" nms.iou=0.3,0.45,0.6)
seeds nms/fit-bccd 8 "${bccd[@]}" "${nms[@]}"
seeds nms/fit-bccd-more-validation 8 "${bccd[@]}" "${nms[@]}" monitor=val/map \
  data.train=trainval data.val=null data.holdout=0.6
seeds nms/check-raccoon 8 "${raccoon[@]}" "${nms[@]}" monitor=val/map data.holdout=0.6

python "$(dirname "$0")/calibrate.py" "$out"
