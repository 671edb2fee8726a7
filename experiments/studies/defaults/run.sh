#!/usr/bin/env bash
# usage: run.sh VOC2007 BCCD RACCOONS OUT [KEY=VALUE ...]
bccd=${2:?name the BCCD folder} raccoons=${3:?name the folder of raccoons}
source "$(dirname "$0")/../common.sh" "$1" "${@:4}"

settings=('anchors.grids=[16,8,4]' matcher=ssd,atss matcher.threshold=0.5,0.4 loss=multibox,quality_focal)
train voc "${voc[@]}" "${settings[@]}"
train bccd data.root="$bccd" "${small_set[@]}" "${settings[@]}"
train raccoons data.root="$raccoons" data.holdout=0.4 "${small_set[@]}" "${settings[@]}"
