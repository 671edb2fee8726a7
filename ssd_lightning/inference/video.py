"""Reading a video's frames upright, and writing them as H.264 with the same timing and sound."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ssd_lightning.data.pixels import to_rgb
from ssd_lightning.errors import UserError

_BT709 = 1


class Frame(NamedTuple):
    pixels: np.ndarray
    pts: int
    duration: int
    sound: list[Any]  # the packets that came before it in the file


class FrameSource(ExitStack, ABC):
    """A video file or a camera, which is closed like a file.

    Attributes:
        rate: Its usual number of frames a second.
        time_base: The unit of its frames' `pts` and `duration`, in seconds.
        length: Its number of frames, if it states one.
        audio: Its first sound track, if it has one.
        last_sound: The packets that followed the last frame.
        problem: Once it has been read, a sentence about what was wrong with it, if anything.
    """

    rate: Fraction
    time_base: Fraction

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.length: int | None = None
        self.audio: Any = None
        self.last_sound: list[Any] = []
        self.problem = ""

    @abstractmethod
    def frames(self) -> Iterator[Frame]:
        """Yields its frames, upright and in RGB."""

    def pixel_aspect(self, size: tuple[int, int]) -> Fraction | None:
        """Returns a pixel's width over its height in frames of this (height, width), if the source states that."""
        return None

    def report_damage(self, damage: str) -> None:
        self.problem = f"{self.name} is damaged ({damage})"


class Reader(FrameSource):
    """Reads a video file."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        try:
            # A playlist would have FFmpeg open other files and addresses.
            self._file = self.enter_context(av.open(f"file:{path}", options={"protocol_whitelist": "file"}))
            self.video: Any = self._file.streams.video[0]
        except (av.FFmpegError, IndexError):
            self.close()
            raise UserError(f"{path} cannot be read as an image or a video: it is cut off, or is neither.") from None
        # With threads for whole frames, an error would lose those under way.
        self.video.codec_context.thread_type = "SLICE"
        self.audio = next(iter(self._file.streams.audio), None)
        self.rate = _fraction(self.video.guessed_rate or self.video.average_rate or 25)
        self.time_base = _fraction(self.video.time_base)
        self.length = self.video.frames or None

    def pixel_aspect(self, size: tuple[int, int]) -> Fraction | None:
        if not (aspect := self.video.sample_aspect_ratio):
            return None
        turned = size != (self.video.codec_context.height, self.video.codec_context.width)
        return _fraction(aspect) ** (-1 if turned else 1)

    def frames(self) -> Iterator[Frame]:
        step = max(1, round(1 / (self.rate * self.time_base)))
        reformatter = VideoReformatter()
        last, end = None, 0
        for frame in self._decoded():
            in_order = frame.pts is not None and (last is None or frame.pts > last)
            last = frame.pts if in_order else end
            end = last + (frame.duration or step)
            if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
                pixels = to_rgb(reformatter.reformat(frame, format="gray16le", threads=1).to_ndarray())
            else:
                pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            sound, self.last_sound = self.last_sound, []
            yield Frame(_as_displayed(pixels, frame), last, end - last, sound)
        if self.video.duration:
            stated = ((self.video.start_time or 0) + self.video.duration) * self.time_base
        else:  # the file's length may be its sound's
            stated = 0 if self.audio else (self._file.duration or 0) / av.time_base
        if (seconds := float(end * self.time_base)) + 0.5 < stated:
            self.report_damage(f"it ends after {seconds:.1f} of its {float(stated):.1f} seconds")

    def _decoded(self) -> Iterator[Any]:
        try:
            for packet in self._file.demux(*filter(None, (self.video, self.audio))):
                if packet.stream is not self.video:
                    if packet.size:
                        self.last_sound.append(packet)
                    continue
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    self.report_damage("some of its frames cannot be decoded")
        except av.FFmpegError:
            self.report_damage("its end cannot be read")
            yield from self.video.decode(None)


class Writer(ExitStack):
    """Writes frames as H.264. A frame with an odd side gains a row or a column, as browsers require."""

    def __init__(self, path: Path, reader: FrameSource, size: tuple[int, int]) -> None:
        """`size` is the first frame's height and width."""
        super().__init__()
        self._file = self.enter_context(av.open(f"file:{path}", "w", "mp4", options={"movflags": "+faststart"}))
        self._reader = reader
        self._to_yuv = VideoReformatter()
        self._video: Any = self._file.add_stream("libx264", reader.rate, {"preset": "superfast", "crf": "22"})
        codec = self._video.codec_context
        codec.height, codec.width = (side + side % 2 for side in size)
        codec.pix_fmt = "yuv420p"
        codec.time_base = self._video.time_base = reader.time_base
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.max_b_frames = 0  # so that packets leave in the order of their durations
        if aspect := reader.pixel_aspect(size):
            codec.sample_aspect_ratio = aspect
        self._durations: dict[int, int] = {}
        self._audio: Any = None
        if reader.audio:
            self._copies_audio = reader.audio.codec_context.codec.canonical_name == "aac"  # which every browser plays
            add = self._file.add_stream_from_template
            self._audio = (
                add(reader.audio) if self._copies_audio else self._file.add_stream("aac", 48000, layout="stereo")
            )

    def write(self, frame: Frame, pixels: np.ndarray) -> None:
        self._write_sound(frame.sound)
        if pixels.shape[0] % 2 or pixels.shape[1] % 2:
            pixels = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), "edge")
        codec = self._video.codec_context
        rgb = av.VideoFrame.from_numpy_buffer(pixels)
        yuv = self._to_yuv.reformat(
            rgb, codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
        )
        yuv.pts = frame.pts
        yuv.time_base = self._reader.time_base
        self._durations[frame.pts] = frame.duration
        self._write_video(yuv)

    def finish(self) -> None:
        self._write_video(None)
        self._write_sound(self._reader.last_sound)
        if self._audio and not self._copies_audio:
            self._file.mux(self._audio.encode(None))

    def _write_video(self, frame: Any) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._file.mux(packet)

    def _write_sound(self, packets: list[Any]) -> None:
        for packet in packets:
            try:
                if self._copies_audio:
                    packet.stream = self._audio
                    self._file.mux(packet)
                else:
                    self._file.mux([encoded for part in packet.decode() for encoded in self._audio.encode(part)])
            except av.FFmpegError:
                self._reader.report_damage("some of its sound cannot be read")


def _as_displayed(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Returns the pixels turned and mirrored as the frame's display matrix says, to the nearest quarter turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)


def _fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)
