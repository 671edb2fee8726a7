"""A whole `ssd predict` with the shipped real-time detector, against a plain loop with torchvision's SSDLite320.

python experiments/real_time.py VIDEO

The peer's start-up is left out. Its head is untrained, so no box passes its threshold, and it draws nothing.
"""

import sys
import tempfile
from pathlib import Path

import ssdlite_peer
from common import print_head, print_row, timed
from use import VIEWING, plain_loop, predict, start_of

video = Path(sys.argv[1])
print_head("Work", "Seconds", "Frames a second")
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    one_frame = start_of(video, 1, folder)
    for turn in ("with an empty cache", "again"):
        cost, _, _ = predict("voc_mobile", one_frame, folder, "bfloat16=false")
        print_row(f"ssd predict on one frame, {turn}", f"{cost.seconds:.1f}", "")

    cost, metrics, _ = predict("voc_mobile", video, folder, "bfloat16=false")
    frames = metrics["frames"]
    print_row(f"ssd predict on {frames:,} frames", f"{cost.seconds:.1f}", f"{frames / cost.seconds:.1f}")

    peer = ssdlite_peer.network(20).eval()
    peer.score_thresh = VIEWING
    seconds, _ = timed(lambda: plain_loop(peer, video, folder / "plain.mp4"))
    print_row("torchvision's SSDLite320", f"{seconds:.1f}", f"{frames / seconds:.1f}")
    print(f"\nssd predict is {seconds / cost.seconds:.1f} times as fast.")
