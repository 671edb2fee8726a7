"""Following a camera or a playing video in real time, which means dropping the frames that come too fast."""

import threading
import time
from collections.abc import Generator, Iterator
from fractions import Fraction

from ssd_lightning.inference.video import Frame


class LiveFrames:
    """Yields the newest frame whenever one is asked for, so that a slow consumer never falls behind.

    A thread takes each frame from the source at the time that its `pts` gives.

    Attributes:
        dropped: How many frames were replaced by a newer one before they were asked for.
    """

    def __init__(self, frames: Iterator[Frame], time_base: Fraction) -> None:
        self.dropped = 0
        self._frames = frames
        self._time_base = time_base
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._newest: Frame | None = None
        self._has_ended = False
        self._error: Exception | None = None

    def __iter__(self) -> Generator[Frame, None, None]:
        thread = threading.Thread(target=self._follow_source, daemon=True)
        thread.start()
        try:
            while (frame := self._take()) is not None:
                yield frame
        finally:
            self._stopping.set()
            thread.join()
        if self._error:
            raise self._error

    def _take(self) -> Frame | None:
        with self._changed:
            self._changed.wait_for(lambda: self._newest is not None or self._has_ended)
            frame, self._newest = self._newest, None
            return frame

    def _follow_source(self) -> None:
        try:
            start = None
            for frame in self._frames:
                seconds = float(frame.pts * self._time_base)
                if start is None:
                    start = time.monotonic() - seconds
                if self._stopping.wait(start + seconds - time.monotonic()):
                    return
                self._offer(frame)
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()

    def _offer(self, frame: Frame) -> None:
        with self._changed:
            if self._newest is not None:
                frame = frame._replace(sound=self._newest.sound + frame.sound)
                self.dropped += 1
            self._newest = frame
            self._changed.notify()
