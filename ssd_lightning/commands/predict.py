"""`ssd predict` annotates an image, a folder of images or a video."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ssd_lightning.commands.arguments import call_with_settings, claim_out
from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.data.layout import walk
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import replacing, write_json
from ssd_lightning.hardware import keep_freed_memory
from ssd_lightning.inference.annotate import Annotator
from ssd_lightning.inference.detector import Detector
from ssd_lightning.pretrained import SHIPPED
from ssd_lightning.process import importing
from ssd_lightning.runs.folder import new_out
from ssd_lightning.settings import checked

_TEXT_SUFFIXES = (".xml", ".json", ".txt", ".csv", ".md", ".yaml")


def run(arguments: Sequence[str]) -> int:
    return call_with_settings(_predict, arguments)


@checked
def _predict(
    source: Path | None = None,
    checkpoint: str = SHIPPED,
    out: Path | None = None,
    device: str | None = None,
    trust: bool = False,
    bfloat16: bool = True,
    nms: str | None = None,
    *,
    nms_options: dict[str, Any],
) -> int:
    if source is None or not (source := Path(os.path.abspath(source.expanduser()))).exists():  # noqa: PTH100
        found = f"source={source} does not exist" if source else "ssd predict needs a source"
        raise UserError(f"{found}: set source=PATH to an image, a folder of images or a video.")
    out = claim_out(out or new_out(), ("annotated", "detections.json"), "frames_per_second")
    copies = out / "annotated"
    files, others = [source], list[str]()
    if source.is_dir():
        every = [*map(Path, walk(source))]
        files = [path for path in every if path.suffix.lower() in IMAGE_SUFFIXES]
        others = [path.name for path in every if path.suffix.lower() not in {*IMAGE_SUFFIXES, *_TEXT_SUFFIXES}]
    if not files:
        raise UserError(f"source={source} has no images ({', '.join(sorted(IMAGE_SUFFIXES))}): name a folder that has.")
    if any(copies in path.resolve().parents for path in files):
        raise UserError(f"The annotated copies in {copies} would replace source={source}: choose another out.")
    began = time.time()
    keep_freed_memory()
    with importing():
        detector = Detector(checkpoint, device, trust, bfloat16, nms, **nms_options)

    start = time.perf_counter()
    with (
        tqdm(unit=" frames", leave=False, delay=0.5, mininterval=0.2 if sys.stderr.isatty() else 10) as bar,
        replacing(out / "detections.json") as results,
    ):

        def advance(total: int | None) -> None:
            bar.total = total
            bar.update()

        annotator = Annotator(detector, results, advance)
        results.write(b"[\n")
        if source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES - {".gif"}:
            folder = source if source.is_dir() else source.parent
            annotator.images(folder, [path.relative_to(folder) for path in files], copies)
        else:
            annotator.video(source, copies / source.with_suffix(".mp4").name)
        results.write(b"\n]\n")
        if not annotator.frames:
            raise UserError(annotator.problems[0])
    seconds, frames, problems = time.perf_counter() - start, annotator.frames, annotator.problems
    counts = {"frames": frames, "detections": annotator.detections, "unreadable": len(problems)}
    write_json(out / "metrics.json", counts | {"seconds": round(seconds, 3), "frames_per_second": frames / seconds})
    for problem in problems:
        print(problem, file=sys.stderr)
    if others:
        print(f"Passed over, as they are not images of a known kind: {len(others):,} ({listing(others, 3)}).")
    earlier = sum(path.stat().st_mtime < began for path in copies.rglob("*") if path.is_file())
    print(f"Annotated: {copies}, beside {earlier:,} from an earlier command" if earlier else f"Annotated: {copies}")
    print(f"Detections above {detector.nms.score:.2f}: {annotator.detections:,}, in {out / 'detections.json'}")
    print(
        f"{frames:,} {'frames' if frames > 1 else 'frame'} in {seconds:.1f} s: {frames / seconds:.1f} frames a second"
    )
    return int(bool(problems))
