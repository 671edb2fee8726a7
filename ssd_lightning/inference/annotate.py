"""Annotating images and videos, with reading, detection and writing running at the same time."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from threading import Event
from typing import IO, Any

import cv2
import numpy as np

from ssd_lightning.data.images import as_pixels
from ssd_lightning.errors import UserError
from ssd_lightning.files import replacing, replacing_by_name
from ssd_lightning.inference.detector import Detector
from ssd_lightning.inference.draw import draw_on_array
from ssd_lightning.inference.window import Window
from ssd_lightning.structures import Detections

_WRITABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


class Annotator:
    """Writes annotated copies and their detections.

    Attributes:
        problems: A sentence for each file that could not be read whole.
        dropped: How many frames of a live source came too fast to be annotated.
    """

    def __init__(self, detector: Detector, results: IO[bytes], advance: Callable[[int | None], None]) -> None:
        """`results` gets the entries of a JSON list. `advance` is told of each frame, with how many there are."""
        self.detector = detector
        self.results = results
        self.advance = advance
        self.frames = self.detections = self.dropped = 0
        self.problems: list[str] = []
        self._ids = list(detector.categories.values())

    def images(self, folder: Path, names: Sequence[Path], out: Path) -> None:
        """Annotates the images with these paths relative to `folder`, and writes the copies below `out`."""

        def read() -> Iterator[tuple[np.ndarray, Path]]:
            for name in names:
                try:
                    yield as_pixels(folder / name), name
                except UserError as error:
                    self.problems.append(str(error))

        with closing(self.detector.pipelined(read())) as stream:
            for (image, name), found in stream:
                copy = out / (name if name.suffix.lower() in _WRITABLE_SUFFIXES else f"{name}.jpg")
                done, encoded = cv2.imencode(copy.suffix, cv2.cvtColor(draw_on_array(image, found), cv2.COLOR_RGB2BGR))
                if done:
                    with replacing(copy, durable=False) as file:
                        file.write(encoded.data)
                else:
                    self.problems.append(f"{folder / name} has no annotated copy: it is too large for its format.")
                number = int(name.stem) if name.stem.isdecimal() else name.stem
                image_fields = {"image_id": number, "file_name": name.as_posix(), "source": folder.name}
                self._record(found, image_fields, len(names))

    def video(self, source: Path | int, out: Path, show: bool, stop: Event) -> None:
        """Annotates a video or a camera until it ends or `stop` is set, and writes the copy to `out`.

        Args:
            show: Play it in a window too. Closing that sets `stop`.
        """
        from ssd_lightning.inference.frames import VideoDetections
        from ssd_lightning.inference.video import Writer

        with ExitStack() as stack:
            frames = stack.enter_context(VideoDetections(self.detector, source, live=show))
            reader = frames.source
            window = stack.enter_context(closing(Window(reader.name, stop.set))) if show else None
            first = next(iter(frames))
            partial = stack.enter_context(replacing_by_name(out))
            writer = stack.enter_context(Writer(partial, reader, first[0].pixels.shape[:2]))
            for frame, found in chain([first], frames):
                annotated = draw_on_array(frame.pixels, found)
                if window:
                    window.show(annotated)
                writer.write(frame, annotated)
                frame_fields = {"image_id": self.frames, "seconds": round(float(frame.pts * reader.time_base), 4)}
                self._record(found, frame_fields, reader.length)
                if stop.is_set():
                    break
            frames.stop_reading()
            writer.finish()
        self.dropped = frames.dropped
        if reader.problem:
            self.problems.append(f"{reader.problem}: the {self.frames:,} frames that were read are done.")

    def _record(self, found: Detections, image_fields: dict[str, Any], total: int | None) -> None:
        rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
        for (x1, y1, x2, y2), score, label in rows:
            box = [round(side, 2) for side in (x1, y1, x2 - x1, y2 - y1)]
            category = {"category_id": self._ids[label], "category": found.classes[label]}
            if self.detections:
                self.results.write(b",\n")
            self.results.write(json.dumps(image_fields | category | {"bbox": box, "score": round(score, 6)}).encode())
            self.detections += 1
        self.frames += 1
        self.advance(total)
