#!/usr/bin/env bash
# The paper's Tables 2 and 3 with its own network, on VOC 07+12. For GPUs: each training is 120,000 steps.
# usage: faithful.sh VOCDEVKIT OUT [KEY=VALUE ...]
set -euo pipefail
paper=(experiment=ssd300 data=voc0712 data.root="${1:?name the VOCdevkit folder}" augment.geometry.zoom_out.p=0 loss.bias=0)
out=${2:?name a folder for the results}

ssd train -m "${paper[@]}" anchors=ssd300_no_thirds,ssd300_squares out="$out/table2" "${@:3}"
ssd train -m "${paper[@]}" anchors=ssd300,ssd300_layers5,ssd300_layers4,ssd300_layers3,ssd300_layers2,ssd300_layers1 \
  anchors.border=keep,ignore out="$out/table3" "${@:3}"
