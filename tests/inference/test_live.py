import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest

from ssd_lightning import Detector, UserError
from ssd_lightning.inference.live import LiveFrames
from ssd_lightning.inference.video import Frame
from tests.helpers import metrics
from tests.inference.test_video import frames, write_video


@pytest.fixture(scope="module")
def detector(trained):
    return Detector(trained / "onnx/detector.onnx", score=0.01)


@pytest.fixture
def camera(monkeypatch):
    """Stands in for OpenCV's camera 0, with frames that are red in its BGR order."""

    class Capture:
        given = 0
        released = False
        after_frame = staticmethod(lambda given: True)

        def __init__(self, number):
            self.number = number

        def isOpened(self):
            return self.number == 0

        def get(self, property_id):
            return 0.0

        def read(self):
            time.sleep(0.01)
            Capture.given += 1
            return Capture.after_frame(Capture.given), np.full((48, 64, 3), (0, 0, 255), np.uint8)

        def release(self):
            Capture.released = True

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    return Capture


@pytest.fixture
def display(monkeypatch):
    pytest.importorskip("tkinter")
    if not shutil.which("Xvfb"):
        pytest.skip("needs Xvfb on PATH")
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True) as server:
        monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
        yield
        server.terminate()


def test_python_gets_every_frame_of_a_file_with_its_detections(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", range(12), Fraction(1, 10))
    pairs = list(detector.video(path))
    assert [int(frame[40, 40, 1]) for frame, _ in pairs] == pytest.approx(range(20, 44, 2), abs=2)
    assert all(len(found) and found.scores.allclose(detector(frame).scores, atol=1e-4) for frame, found in pairs)


def test_images_that_run_side_by_side_get_their_own_detections(trained, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    detector = Detector(trained / "onnx/detector.onnx", bfloat16=False, score=0.01)
    images = sorted((trained / "examples").iterdir()) * 2
    for image, found in zip(images, detector(images), strict=True):
        assert found.scores.allclose(detector(image).scores, atol=1e-4)


def test_leaving_the_loop_early_ends_the_threads(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", range(100), Fraction(1, 10))
    before = threading.active_count()
    for live in (False, True):
        for _ in detector.video(path, live):
            assert threading.active_count() > before
            break
        assert threading.active_count() == before


def test_a_slow_consumer_gets_the_newest_frame_and_all_the_sound():
    first_is_taken, rest_have_come = threading.Event(), threading.Event()

    def source():
        for number in range(5):
            yield Frame(np.zeros(0), number, 1, [f"sound {number}"])
            first_is_taken.wait()
        rest_have_come.set()

    live = LiveFrames(source(), Fraction(1, 1000))
    stream = iter(live)
    assert next(stream).pts == 0
    first_is_taken.set()
    rest_have_come.wait()
    assert [(frame.pts, frame.sound) for frame in stream] == [(4, ["sound 1", "sound 2", "sound 3", "sound 4"])]
    assert live.dropped == 3


def test_a_live_file_plays_no_faster_than_its_frames_times(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", range(6), Fraction(1, 10))
    start = time.monotonic()
    *_, (last, _) = detector.video(path, live=True)
    assert time.monotonic() - start >= 0.5
    assert last[40, 40, 1] == pytest.approx(30, abs=2)


def test_a_camera_gives_rgb_frames_and_is_released(detector, camera):
    for frame, _ in detector.video(0):
        assert frame[0, 0].tolist() == [255, 0, 0]
        break
    assert camera.released
    with pytest.raises(UserError, match="Camera 1 cannot be opened"):
        next(detector.video(1))


def test_ctrl_c_ends_a_recording_and_keeps_it(ssd, trained, camera):
    camera.after_frame = staticmethod(lambda given: given not in (20, 21) or not os.kill(os.getpid(), signal.SIGINT))
    ssd("predict", f"checkpoint={trained / 'onnx/detector.onnx'}", "source=0", "nms.score=0.01", "out=o")
    times = [seconds for seconds, _ in frames("o/annotated/camera-0.mp4")]
    assert len(times) == metrics("o")["frames"]
    stated = sorted({entry["seconds"] for entry in json.loads(Path("o/detections.json").read_text())})
    assert np.diff(times) == pytest.approx(np.diff(stated), abs=1e-3)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert "choose another out" in ssd("predict", "source=0", "out=o", status=2).err


def test_a_camera_that_is_unplugged_keeps_its_recording(ssd, trained, camera):
    camera.after_frame = staticmethod(lambda given: given <= 10)
    said = ssd("predict", f"checkpoint={trained / 'onnx/detector.onnx'}", "source=0", "out=o", status=1)
    assert "Camera 0 has stopped giving frames" in said.err
    assert metrics("o")["frames"] + metrics("o")["dropped"] == 10
    assert len(frames(next(Path("o/annotated").iterdir()))) == metrics("o")["frames"]


CLOSES_AFTER_THREE_FRAMES = """
from ssd_lightning.cli.main import main
from ssd_lightning.inference.window import Window

show, shown = Window.show, []

def show_then_close(window, pixels):
    show(window, pixels)
    shown.append(print("shown", window._photo.width(), window._photo.height()))
    if len(shown) == 3:
        window._root.tk.call(window._root.protocol("WM_DELETE_WINDOW"))

Window.show = show_then_close
main()
"""


def test_show_plays_a_video_until_its_window_is_closed(trained, display, tmp_path):
    path = write_video(tmp_path / "a.mp4", range(100), Fraction(1, 10), sound="aac")
    options = f"checkpoint={trained / 'onnx/detector.onnx'}", f"source={path}", "show=true", f"out={tmp_path / 'o'}"
    # In a process of its own, since Xlib ends a process that outlives its display.
    said = subprocess.check_output([sys.executable, "-c", CLOSES_AFTER_THREE_FRAMES, "predict", *options], text=True)
    assert said.count("shown 64 48") == 3
    assert len(frames(tmp_path / "o/annotated/a.mp4")) == 3


def test_show_needs_a_display_and_a_video(ssd, trained, monkeypatch):
    pytest.importorskip("tkinter")
    monkeypatch.delenv("DISPLAY", raising=False)
    options = "predict", f"checkpoint={trained / 'onnx/detector.onnx'}", "show=true", "out=o"
    video = write_video("a.mp4", range(3), Fraction(1, 10))
    # In a process of its own, since Tcl aborts if another thread later collects its interpreter as garbage.
    command = [sys.executable, "-m", "ssd_lightning", *options, f"source={video}"]
    assert "needs a display" in subprocess.run(command, capture_output=True, text=True).stderr
    assert "is neither" in ssd(*options, f"source={trained / 'examples'}", status=2).err
