#!/usr/bin/env bash
# usage: run.sh VOC2007 BCCD OUT [KEY=VALUE ...]
bccd=${2:?name the BCCD folder}
source "$(dirname "$0")/../common.sh" "$1" "${@:3}"

# both NAME [KEY=VALUE ...]: the default boxes against fitted ones, at one and at four boxes a cell.
both() {
  for k in 1 4; do
    ssd anchors "${labels[@]}" anchors.k=$k fit=true out="$out/$1/fit$k"
    train "$1/k$k" "${labels[@]}" anchors.k=$k anchors=default,"$out/$1/fit$k/anchors.yaml" "${@:2}"
  done
  ssd report "$out/$1"/k{1,4} out="$out/$1/report"
}

labels=("${voc_labels[@]}" 'anchors.grids=[16,8,4]')
both voc "${short[@]}"
labels=(data.root="$bccd")
both bccd trainer.max_epochs=30 trainer.check_val_every_n_epoch=10
