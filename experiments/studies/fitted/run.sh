#!/usr/bin/env bash
# usage: run.sh VOC2007 BCCD STEEL OUT [KEY=VALUE ...]
bccd=${2:?name the BCCD folder} steel=${3:?name the folder of steel defects}
source "$(dirname "$0")/../common.sh" "$1" "${@:4}"

# compare NAME [KEY=VALUE ...] fits anchors to the data in `labels`, and trains them beside the default ones.
compare() {
  ssd anchors "${labels[@]}" 'anchors.grids=[16,8,4]' fit=true out="$out/$1-fit"
  train "$1" "${labels[@]}" 'anchors.grids=[16,8,4]' anchors=default,"$out/$1-fit/anchors.yaml" "${@:2}"
}

ssd anchors "${voc_labels[@]}" 'anchors.grids=[16,8,4]' fit=true out="$out/voc-fit" # keeps the default boxes
labels=(data.root="$bccd")
compare bccd "${small_set[@]}"
labels=(data.root="$steel" data.holdout=0.4 'data.keep=[scratches,inclusion]')
compare steel data.size=224 trainer.max_epochs=15 trainer.check_val_every_n_epoch=15
