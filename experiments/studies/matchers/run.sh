#!/usr/bin/env bash
# usage: run.sh VOC2007 OUT [KEY=VALUE ...]
source "$(dirname "$0")/../common.sh"

train sweep "${voc[@]}" 'anchors.grids=[16,8,4]' loss=quality_focal matcher=ssd,atss,task_aligned anchors.k=1,3,6
ssd report "$out/sweep" out="$out/report"
for matcher in ssd atss task_aligned; do
  ssd report "$out/sweep" matcher=$matcher out="$out/$matcher"
done

joint joint head=mobile 'anchors.grids=[14,7,4]' loss=quality_focal matcher=ssd,atss,task_aligned anchors.k=1,3,6
