"""Reading frames from a camera."""

import time
from collections.abc import Iterator
from fractions import Fraction

import cv2

from ssd_lightning.errors import UserError
from ssd_lightning.inference.video import Frame, FrameSource

_USUAL_RATE = 30  # frames a second, for a camera that does not state its own


class Camera(FrameSource):
    """Reads the camera with this number. A frame's `pts` is the time of its arrival, in milliseconds."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Camera {number}")
        self._capture = cv2.VideoCapture(number)
        self.callback(self._capture.release)
        if not self._capture.isOpened():
            self.close()
            raise UserError(f"Camera {number} cannot be opened: check that it is connected, allowed and not in use.")
        stated_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = Fraction(round(stated_rate) if 1 <= stated_rate <= 1000 else _USUAL_RATE)
        self.time_base = Fraction(1, 1000)

    def frames(self) -> Iterator[Frame]:
        duration = round(1 / (self.rate * self.time_base))
        start = None
        pts = -1
        while (captured := self._capture.read())[0]:
            if start is None:
                start = time.monotonic()
            pts = max(pts + 1, int((time.monotonic() - start) / self.time_base))
            yield Frame(cv2.cvtColor(captured[1], cv2.COLOR_BGR2RGB), pts, duration, [])
        self.problem = f"{self.name} has stopped giving frames"
