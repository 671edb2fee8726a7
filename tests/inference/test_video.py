import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from ssd_lightning.inference.video import Reader
from tests.helpers import metrics


def write_video(path, pts, time_base, size=(64, 48), codec="libx264", rotation=0, sound=None, options=None, **flips):
    """Grey frames that grow lighter, with a red corner at the top left."""
    with av.open(str(path), "w", options=options or {}) as file:
        video = file.add_stream(codec, 1 / (time_base * (pts[1] - pts[0])))
        context = video.codec_context
        (context.width, context.height), context.time_base = size, time_base
        context.pix_fmt = "yuv444p" if size[0] % 2 else "yuv420p"
        video.set_display_rotation(rotation, **flips)
        audio = sound and file.add_stream(sound, 44100, layout="mono")
        for number, moment in enumerate(pts):
            pixels = np.full((*size[::-1], 3), 20 + 2 * number, np.uint8)
            pixels[:16, :16] = (255, 0, 0)
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = moment, time_base
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
        if audio:
            tone = av.AudioFrame.from_ndarray(np.sin(np.arange(44100, dtype="f") / 9)[None] / 2, "flt", "mono")
            tone.sample_rate, tone.pts = 44100, 0
            file.mux([*audio.encode(tone), *audio.encode(None)])
    return path


def frames(path):
    with av.open(str(path)) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


@pytest.fixture
def annotated(ssd, trained):
    def predict(source, status=0, score=1):
        checkpoint = f"checkpoint={trained / 'onnx/detector.onnx'}"
        predict.said = ssd("predict", checkpoint, f"source={source}", f"nms.score={score}", "out=o", status=status)
        return Path("o/annotated") / Path(source).with_suffix(".mp4").name

    return predict


@pytest.mark.parametrize(
    ("name", "pts", "time_base"),
    [
        ("ntsc.mp4", range(0, 30030, 1001), Fraction(1, 30000)),
        ("variable.mp4", [0, 40, 50, 300, 333, 1000, 1010], Fraction(1, 1000)),
        ("a b:c.mkv", [0, 40, 50, 300, 333, 1000, 1010], Fraction(1, 1000)),
    ],
)
def test_every_frame_keeps_its_time_and_its_colours(annotated, tmp_path, name, pts, time_base):
    out = annotated(write_video(tmp_path / name, pts, time_base))
    before, after = frames(tmp_path / name), frames(out.resolve())
    assert [time for time, _ in after] == pytest.approx([float(moment * time_base) for moment in pts], abs=1e-6)
    assert (
        max(np.abs(a.astype(int) - b)[[4, 40], [4, 40]].max() for (_, a), (_, b) in zip(before, after, strict=True)) < 8
    )
    with av.open(str(out.resolve())) as file:
        context = file.streams.video[0].codec_context
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")


@pytest.mark.parametrize(("rotation", "corner"), [(90, (-4, 4)), (-90, (4, -4)), (180, (-4, -4))])
def test_a_tagged_video_with_odd_sides_comes_out_upright(annotated, rotation, corner):
    [(_, first), *_] = frames(annotated(write_video("a.mp4", range(3), Fraction(1, 10), (65, 49), rotation=rotation)))
    assert first.shape[:2] == ((50, 66) if rotation == 180 else (66, 50))
    assert first[corner][0] > 200


@pytest.mark.parametrize(
    ("rotation", "flip", "corner"),
    [(0, "hflip", (4, -4)), (0, "vflip", (-4, 4)), (90, "hflip", (-4, -4)), (90, "vflip", (4, 4))],
)
def test_a_display_matrix_may_mirror_the_frames(tmp_path, rotation, flip, corner):
    with Reader(write_video(tmp_path / "a.mp4", range(2), Fraction(1, 10), rotation=rotation, **{flip: True})) as video:
        pixels = next(video.frames()).pixels
    assert pixels.shape[:2] == ((64, 48) if rotation else (48, 64))
    assert pixels[corner][0] > 200


def test_a_thermal_video_is_stretched_as_its_images_would_be(tmp_path):
    samples = np.full((48, 64), 7200, np.uint16)
    samples[:16, :16] = 7400
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", 10, width=64, height=48, pix_fmt="gray16le")
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(samples, "gray16le")), *stream.encode(None)])
    with Reader(tmp_path / "a.mkv") as video:
        assert next(video.frames()).pixels[[4, 40], 4, 0].tolist() == [255, 0]


@pytest.mark.parametrize(("name", "sound"), [("a.mp4", "aac"), ("a.mov", "pcm_s16le"), ("a.mkv", "mp3")])
def test_the_sound_is_kept(annotated, name, sound):
    with av.open(str(annotated(write_video(name, range(10), Fraction(1, 10), sound=sound)))) as file:
        parts = list(file.decode(audio=0))
        assert file.streams.audio[0].codec_context.name == "aac"
    assert sum(part.samples / part.sample_rate for part in parts) == pytest.approx(1, abs=0.1)
    assert np.concatenate([part.to_ndarray()[0] for part in parts]).std() > 0.2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_that_is_cut_off_is_done_as_far_as_it_goes(annotated, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(Path(name), range(100), Fraction(1, 10), (256, 256), "mpeg4", options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert 30 < len(frames(annotated(path, status=1))) == metrics("o")["frames"] < 100
    assert "is damaged" in annotated.said.err


def test_a_video_whose_index_is_cut_off_gets_a_clear_error(annotated):
    path = write_video(Path("a.mp4"), range(30), Fraction(1, 10))
    path.write_bytes(path.read_bytes()[:1200])
    annotated(path, status=2)
    assert "cut off" in annotated.said.err
    assert not [path for path in Path("o").rglob("*") if path.is_file()]


def test_a_browser_plays_it_and_detections_are_by_frame(annotated, opened):
    out = annotated(write_video("a.mp4", range(10), Fraction(1, 10), sound="aac"), score=0.01)
    assert {entry["image_id"] for entry in json.loads(Path("o/detections.json").read_text())} == set(range(10))
    Path("page.html").write_text(f'<video src="{out}" muted autoplay></video>')
    page = opened(Path("page.html"))
    page.wait_for_function("document.querySelector('video').currentTime > 0.2")
    assert page.evaluate("document.querySelector('video').videoWidth") == 64
