#!/usr/bin/env bash
# usage: run.sh VOC2007 OUT [KEY=VALUE ...]
source "$(dirname "$0")/../common.sh"

train whole "${voc[@]}" head.channels=64 anchors=ssd300
checkpoints=("$out"/whole/*/best.ckpt)
ssd anchors checkpoint="${checkpoints[0]}" prune=true trainer.limit_val_batches=32 out="$out/pruning"
train pruned "${voc[@]}" head.channels=64 anchors="$out/pruning/anchors.yaml"
ssd report "$out"/{whole,pruned} out="$out/report"
