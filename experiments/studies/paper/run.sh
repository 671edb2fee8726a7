#!/usr/bin/env bash
# usage: run.sh VOC2007 OUT [KEY=VALUE ...]
source "$(dirname "$0")/../common.sh"

layers=ssd300,ssd300_layers5,ssd300_layers4,ssd300_layers3,ssd300_layers2,ssd300_layers1
joint keep data.size=300 head=depthwise anchors=$layers,ssd300_no_thirds,ssd300_squares
joint ignore data.size=300 head=depthwise anchors=$layers anchors.border=ignore
