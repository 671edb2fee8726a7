#!/usr/bin/env bash
# usage: run.sh VOC2007 OUT [KEY=VALUE ...]
source "$(dirname "$0")/../common.sh"

frozen=("${voc[@]}" head.channels=64 trainer.max_epochs=4)
train table2 "${frozen[@]}" anchors=ssd300_no_thirds,ssd300_squares
train table3 "${frozen[@]}" anchors=ssd300,ssd300_layers3,ssd300_layers1 anchors.border=keep,ignore
ssd report "$out"/{table3,table2} anchors=ssd300,ssd300_no_thirds,ssd300_squares anchors.border=keep out="$out/shapes"
ssd report "$out/table3" out="$out/layers"
