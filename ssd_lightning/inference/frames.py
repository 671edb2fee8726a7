"""The frames of a video file or a camera, each with its detections."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from ssd_lightning.errors import UserError
from ssd_lightning.inference.camera import Camera
from ssd_lightning.inference.live import LiveFrames
from ssd_lightning.inference.video import Frame, FrameSource, Reader
from ssd_lightning.structures import Detections

if TYPE_CHECKING:
    from ssd_lightning.inference.detector import Detector


class VideoDetections(ExitStack):
    """Iterates once over a source's frames and their detections. The arguments are those of `Detector.video`."""

    def __init__(self, detector: "Detector", source: str | Path | int, live: bool) -> None:
        super().__init__()
        is_camera = isinstance(source, int)
        opened = Camera(source) if isinstance(source, int) else Reader(Path(source).expanduser())
        self.source: FrameSource = self.enter_context(opened)
        self._live = LiveFrames(opened.frames(), opened.time_base) if live or is_camera else None
        self._pairs = self.enter_context(closing(self._detect(detector)))

    def __iter__(self) -> Generator[tuple[Frame, Detections], None, None]:
        return self._pairs

    def stop_reading(self) -> None:
        """Ends the threads that read and detect ahead, and leaves the source open."""
        self._pairs.close()

    @property
    def dropped(self) -> int:
        """How many frames of a live source came too fast to be detected in."""
        return self._live.dropped if self._live else 0

    def _detect(self, detector: "Detector") -> Generator[tuple[Frame, Detections], None, None]:
        is_empty = True
        with closing(self._one_by_one(detector) if self._live else detector.pipelined(self.source.frames())) as pairs:
            for pair in pairs:
                is_empty = False
                yield pair
        if is_empty:
            raise UserError(f"{self.source.name} has no frame that can be decoded: it is cut off, or damaged.")

    def _one_by_one(self, detector: "Detector") -> Generator[tuple[Frame, Detections], None, None]:
        """Takes a frame only when it can start on it, since one that waited in a queue would be shown late."""
        assert self._live is not None
        with closing(iter(self._live)) as frames:
            for frame in frames:
                yield frame, detector(frame.pixels)
