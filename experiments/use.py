"""Prediction against torchvision's SSDLite320 with the same trained weights.

python experiments/use.py RACE/ssdlite/weights.pt VIDEO IMAGES [image video folder memory]

The weights are those that race.py leaves. IMAGES is a folder of at least 1,000.
"""

import argparse
import statistics
import tempfile
from itertools import islice
from pathlib import Path

import av
import cv2
import ssdlite_peer
import torch
from common import print_head, print_row, ssd, timed

from ssd_lightning import Detector
from ssd_lightning.data.images import read_image
from ssd_lightning.files import read_json
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import SSDLiteMobileNet

VIEWING = 0.5


def models(weights, folder):
    """torchvision's, and a checkpoint of ours. The race's backbone keeps ImageNet's normalisation and eps."""
    theirs = ssdlite_peer.network(20)
    theirs.load_state_dict(torch.load(weights))
    checkpoint, imagenet = Checkpoint.load(weights), SSDLiteMobileNet(pretrained=False)
    checkpoint.config["backbone"]["eps"] = 1e-5
    checkpoint.backbone |= {"mean": imagenet.mean, "std": imagenet.std}
    checkpoint.save(folder / "ssdlite.ckpt")
    return theirs.eval(), folder / "ssdlite.ckpt"


@torch.inference_mode()
def their_detections(theirs, pixels):
    return theirs([torch.from_numpy(pixels).permute(2, 0, 1) / 255])[0]


def milliseconds(detect, images):
    return 1000 * statistics.median(timed(lambda image=image: detect(image))[0] for image in images)


def image(theirs, checkpoint, options, folder):
    images = [*map(read_image, sorted(options.images.iterdir())[:60])]
    for score in (0.001, VIEWING):  # torchvision's default, and one for viewing
        theirs.score_thresh, ours = score, Detector(checkpoint, score=score)
        pairs = [(ours(each).scores[:1], their_detections(theirs, each)["scores"][:1]) for each in images[:10]]
        assert statistics.median(abs(float(a.sum() - b.sum())) for a, b in pairs) < 0.02, "the detections differ"
        rounds = [
            (milliseconds(ours, images), milliseconds(lambda x: their_detections(theirs, x), images)) for _ in range(2)
        ]
        a, b = map(min, zip(*rounds, strict=True))
        print_row(f"One image in Python, scores above {score}", f"{a:.1f} ms", f"{b:.1f} ms", f"{b / a:.1f}x")


def plain_loop(theirs, source, out):
    """With our own encoder settings."""
    with av.open(str(source)) as reader, av.open(str(out), "w") as writer:
        stream = writer.add_stream(
            "libx264", reader.streams.video[0].average_rate, {"preset": "superfast", "crf": "22"}
        )
        for number, frame in enumerate(reader.decode(video=0)):
            pixels = frame.to_ndarray(format="rgb24")
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            found = their_detections(theirs, pixels)
            for box, label, score in zip(found["boxes"].int().tolist(), found["labels"], found["scores"], strict=True):
                cv2.rectangle(pixels, box[:2], box[2:], (255, 0, 0), 2)
                cv2.putText(pixels, f"{label} {score:.2f}", box[:2], cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 0, 0))
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        writer.mux(stream.encode(None))


def predict(checkpoint, source, folder, *more):
    cost = ssd("predict", f"checkpoint={checkpoint}", f"source={source}", *more, f"out={folder / 'out'}", cache=folder)
    figures = read_json(folder / "out" / "metrics.json")
    return cost, figures, f"{figures['frames_per_second']:.1f} frames/s; {cost.seconds:.1f} s with start-up"


def video(theirs, checkpoint, options, folder):
    theirs.score_thresh = VIEWING
    _, figures, said = predict(checkpoint, options.video, folder, f"nms.score={VIEWING}")
    seconds, _ = timed(lambda: plain_loop(theirs, options.video, folder / "plain.mp4"))
    peer = f"{figures['frames'] / seconds:.1f} frames/s"
    print_row(f"A video of {figures['frames']:,} frames", said, peer, f"{seconds / figures['seconds']:.1f}x")


def linked(images, count, folder):
    (folder := folder / f"images-{count}").mkdir(exist_ok=True)
    for path in sorted(images.iterdir())[:count]:
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.resolve())
    return folder


def folder(theirs, checkpoint, options, folder):
    print_row("A folder of 1,000 images", predict(checkpoint, linked(options.images, 1000, folder), folder)[2], "", "")


def start_of(video, frames, folder):
    with av.open(str(video)) as reader, av.open(str(path := folder / f"{frames}.mp4"), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in islice(reader.demux(video=0), frames):
            packet.stream = stream
            writer.mux(packet)
    return path


def memory(theirs, checkpoint, options, folder):
    with av.open(str(options.video)) as reader:
        frames = reader.streams.video[0].frames
    ssd("export", f"checkpoint={checkpoint}", f"out={folder / 'onnx'}", cache=folder)
    for count in (frames // 10, frames):
        cost, _, said = predict(folder / "onnx/detector.onnx", start_of(options.video, count, folder), folder)
        print_row(f"From its ONNX file, {count:,} frames", f"{said}; {cost.gigabytes:.2f} GB", "", "")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (image, video, folder, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("weights", "video", "images"):
        parser.add_argument(name, type=Path)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(benchmarks)}")
    options = parser.parse_args()
    print_head("Work", "ssd_lightning", "torchvision", "Ratio")
    with tempfile.TemporaryDirectory() as temporary:
        pair = models(options.weights, Path(temporary))
        for name in options.only or benchmarks:
            benchmarks[name](*pair, options, Path(temporary))
