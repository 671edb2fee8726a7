#!/usr/bin/env bash
# usage: run.sh VOC2007 OUT [KEY=VALUE ...]
source "$(dirname "$0")/../common.sh"

settings=('anchors.grids=[4],[4,2,1],[8,4,2],[16,8,4,2],[24,12,6,3]' anchors.k=1,6 anchors.zoom=2 matcher.threshold=0.4,0.6)
train main "${voc[@]}" "${settings[@]}"
train tutorial "${voc[@]}" anchors=tutorial matcher.threshold=0.4
train nms "${voc[@]}" 'anchors.grids=[16,8,4,2]' anchors.k=6 anchors.zoom=2 matcher.threshold=0.4 \
  nms.iou=0.3,0.45,0.6 nms.score=0.01,0.1
ssd report "$out/main" out="$out/report"

ssd anchors -m "${voc_labels[@]}" "${settings[@]}" out="$out/labels"
ssd compare "$out"/{main,labels} matcher.threshold=0.4 out="$out/comparison"

joint joint head=mobile 'anchors.grids=[7],[7,4,2],[14,7,4,2],[28,14,7,4]' anchors.k=1,6 anchors.zoom=2 matcher.threshold=0.4,0.6
