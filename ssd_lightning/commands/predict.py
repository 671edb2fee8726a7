"""`ssd predict` annotates an image, a folder of images, a video or a camera."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from tqdm import tqdm

from ssd_lightning.commands.arguments import call_with_settings, claim_out
from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.data.layout import walk
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import replacing, write_json
from ssd_lightning.hardware import keep_freed_memory
from ssd_lightning.inference.annotate import Annotator
from ssd_lightning.inference.detector import Detector
from ssd_lightning.pretrained import REAL_TIME, SHIPPED
from ssd_lightning.process import importing
from ssd_lightning.runs.folder import new_out
from ssd_lightning.settings import checked

_TEXT_SUFFIXES = (".xml", ".json", ".txt", ".csv", ".md", ".yaml")
_CAMERA_DIGITS = 3


class _Images(NamedTuple):
    """The images to annotate, by their paths below `folder`, and the names of the files that are passed over."""

    folder: Path
    names: list[Path]
    others: list[str]


def run(arguments: Sequence[str]) -> int:
    return call_with_settings(_predict, arguments)


@checked
def _predict(
    source: Path | None = None,
    checkpoint: str | None = None,
    out: Path | None = None,
    show: bool = False,
    device: str | None = None,
    trust: bool = False,
    bfloat16: bool = True,
    nms: str | None = None,
    *,
    nms_options: dict[str, Any],
) -> int:
    out = claim_out(out or new_out(), ("annotated", "detections.json"), "frames_per_second")
    copies = out / "annotated"
    inputs = _find_source(source, copies)
    if show and isinstance(inputs, _Images):
        raise UserError(f"show=true plays a video or a camera, and source={source} is neither: remove it.")
    if (show or isinstance(inputs, int)) and (out / "detections.json").exists():
        raise UserError(f"out={out} has results already, which a live recording would replace: choose another out.")
    began = time.time()
    keep_freed_memory()
    with importing():
        detector = Detector(checkpoint or SHIPPED, device, trust, bfloat16, nms, **nms_options)
    if not checkpoint and not isinstance(inputs, _Images) and detector.device.type == "cpu":
        print(f"The default detector is accurate but slow on a CPU. For real time, add checkpoint={REAL_TIME}.")

    start = time.perf_counter()
    annotator = _annotate(detector, inputs, out, show)
    _report(annotator, inputs, out, began, time.perf_counter() - start)
    return int(bool(annotator.problems))


def _find_source(source: Path | None, copies: Path) -> _Images | Path | int:
    """Returns the images, the video file or the camera's number that `source` names. A file comes before a camera."""
    if source is None:
        raise UserError("ssd predict needs a source: set source= to an image, a folder, a video, or 0 for a camera.")
    if str(source).isdecimal() and len(str(source)) <= _CAMERA_DIGITS and not source.exists():
        return int(str(source))
    source = Path(os.path.abspath(source.expanduser()))  # noqa: PTH100 (a link keeps its own name)
    if not source.exists():
        raise UserError(f"source={source} does not exist: name an image, a folder of images or a video.")
    files, others = [source], list[str]()
    if source.is_dir():
        every = [*map(Path, walk(source))]
        files = [path for path in every if path.suffix.lower() in IMAGE_SUFFIXES]
        others = [path.name for path in every if path.suffix.lower() not in {*IMAGE_SUFFIXES, *_TEXT_SUFFIXES}]
    if not files:
        raise UserError(f"source={source} has no images ({', '.join(sorted(IMAGE_SUFFIXES))}): name a folder that has.")
    if any(copies in path.resolve().parents for path in files):
        raise UserError(f"The annotated copies in {copies} would replace source={source}: choose another out.")
    if source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES - {".gif"}:
        folder = source if source.is_dir() else source.parent
        return _Images(folder, [path.relative_to(folder) for path in files], others)
    return source


def _annotate(detector: Detector, source: _Images | Path | int, out: Path, show: bool) -> Annotator:
    """Writes the annotated copies and `detections.json`, and returns the annotator with its counts."""
    stop = Event()
    with (
        _stopping_on_signal(stop) if show or isinstance(source, int) else nullcontext(),
        tqdm(unit=" frames", leave=False, delay=0.5, mininterval=0.2 if sys.stderr.isatty() else 10) as bar,
        replacing(out / "detections.json") as results,
    ):

        def advance(total: int | None) -> None:
            bar.total = total
            bar.update()

        annotator = Annotator(detector, results, advance)
        results.write(b"[\n")
        if isinstance(source, _Images):
            annotator.images(source.folder, source.names, out / "annotated")
        else:
            name = f"camera-{source}.mp4" if isinstance(source, int) else source.with_suffix(".mp4").name
            annotator.video(source, out / "annotated" / name, show, stop)
        results.write(b"\n]\n")
        if not annotator.frames:
            raise UserError(annotator.problems[0])
    return annotator


@contextmanager
def _stopping_on_signal(stop: Event) -> Iterator[None]:
    """Makes Ctrl-C, or the closing of the terminal, end a live video between two frames, so that it is kept."""
    with ExitStack() as undo:
        for number in signal.Signals:
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        yield


def _report(annotator: Annotator, source: _Images | Path | int, out: Path, began: float, seconds: float) -> None:
    """Writes `metrics.json`, and prints what was done."""
    frames = annotator.frames
    counts = {"frames": frames, "dropped": annotator.dropped, "detections": annotator.detections}
    speed = {"seconds": round(seconds, 3), "frames_per_second": frames / seconds}
    write_json(out / "metrics.json", counts | {"unreadable": len(annotator.problems)} | speed)
    for problem in annotator.problems:
        print(problem, file=sys.stderr)
    if isinstance(source, _Images) and (others := source.others):
        print(f"Passed over, as they are not images of a known kind: {len(others):,} ({listing(others, 3)}).")
    copies = out / "annotated"
    earlier = sum(path.stat().st_mtime < began for path in copies.rglob("*") if path.is_file())
    print(f"Annotated: {copies}, beside {earlier:,} from an earlier command" if earlier else f"Annotated: {copies}")
    threshold = annotator.detector.nms.score
    print(f"Detections above {threshold:.2f}: {annotator.detections:,}, in {out / 'detections.json'}")
    if annotator.dropped:
        print(f"Frames dropped to keep up: {annotator.dropped:,}")
    noun = "frames" if frames > 1 else "frame"
    print(f"{frames:,} {noun} in {seconds:.1f} s: {frames / seconds:.1f} frames a second")
