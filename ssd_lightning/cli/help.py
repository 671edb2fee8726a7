"""The help screens."""

GENERAL = """\
usage: ssd COMMAND [-m] [KEY=VALUE ...]

Train, sweep and score single-shot detectors.

  ssd data     Check a data set, and picture it in one page
  ssd anchors  Measure how well default boxes cover the labels; fit or prune them
  ssd train    Train one detector, or with -m a sweep of them together
  ssd report   Rank a sweep by any metric, merge several, and write tables for a paper
  ssd compare  Say how well cheap sweeps rank settings as a costly one does
  ssd promote  Fine-tune a sweep's best variants in full
  ssd eval     Score a checkpoint, or another detector's saved detections
  ssd predict  Detect objects in an image, a folder, a video or a camera
  ssd export   Write a detector as ONNX
  ssd explain  Picture an image's way through a detector
  ssd lr       Find a learning rate
  ssd cache    List or clear the cached feature maps of frozen backbones

A first sweep, on generated data:

  ssd train -m 'anchors.grids=[3],[5],[10,5]' anchors.k=1,4 data.size=140 trainer.max_epochs=10

ssd COMMAND --help gives a command's keys and examples.
"""

_FLAGS = """\
  -m, --multirun       Sweep every comma-separated value
  --cfg job            Print the composed config and stop
  --config-dir DIR     Look for your own YAML files there too
  --config-name NAME   Start from that file, such as a run's config.yaml
"""

COMMANDS = {
    "train": f"""\
usage: ssd train [-m] [KEY=VALUE ...]

  ssd train                                    a small generated data set
  ssd train experiment=tutorial data.root=VOCdevkit/VOC2007
  ssd train -m data.root=DIR 'anchors.grids=[4],[4,2,1]' anchors.k=1,3,6 nms.iou=0.45,0.6

  data.root=DIR        A VOC, COCO, YOLO, CVAT or labelme folder, a data.yaml, or a COCO JSON file
  out=DIR              Where results go; the same command with the same out resumes
  hydra/sweeper=race   Train only what may be the best; joint=true shares a backbone that trains
  hydra/sweeper=ablation   Change one key at a time; hydra.sweeper.paired=[A,B] sweeps keys in pairs
  experiment=          fast, mobile, tutorial, ssd300, ssd512, mobilenet_v1, ssdlite320
  matcher=             ssd, atss, task_aligned    loss=  multibox, bce, focal, quality_focal
  head=                fused, plain, depthwise, tutorial
  augment=             maps, zoom, mosaic, ssd, tutorial, none    nms=  greedy, soft, agnostic
  checkpoint=RUN       Fine-tune this detector, on other classes or anchors if need be
  teacher=RUN unlabelled=DIR   Also train on that folder's images, as this detector labels them
  Common keys          anchors.grids anchors.k anchors.zoom matcher.threshold nms.iou
                       backbone.name backbone.frozen data.size data.tile data.batch_size
                       optimizer.lr trainer.max_epochs trainer.devices data.folds seed dry_run reuse

{_FLAGS}""",
    "eval": f"""\
usage: ssd eval [-m] [KEY=VALUE ...]

  ssd eval checkpoint=RUN split=test
  ssd eval checkpoint=SWEEP top=3 split=test                             every seed of the best variants
  ssd eval -m checkpoint=RUN nms.iou=0.3,0.45,0.6 nms.score=0.01,0.1     one forward pass
  ssd eval detections=results.json data.root=DIR split=test

  checkpoint=RUN       A run's folder, a .ckpt or .onnx file; its config is the starting point
  checkpoint=SWEEP     Its top=N variants (3), by its own metric or monitor=; the scores join its report
  detections=PATH      COCO results JSON, or a folder of the VOC devkit's text files
  split=NAME           val (the default), test, or any split of the data set
  out=DIR              Where results go
  trust=true           Let a checkpoint build classes that are not ours
  Other keys           data.* nms=soft nms.* trainer.*

{_FLAGS}""",
    "data": """\
usage: ssd data [KEY=VALUE ...]

  ssd data data.root=DIR                       counts, samples, problems, and how to train
  ssd data data=voc07 data.download=true       fetches VOC2007 first; also voc0712 and coco

  data.root=DIR        A VOC, COCO, YOLO, labelme or CVAT folder, a data.yaml, or one label file
  data.images=DIR      The images' folder, and data.annotations the labels', if there are several
  Splits               data.train data.val data.test data.holdout data.group_by data.fraction data.seed
  Classes              'data.keep=[cat,dog]' 'data.drop=[bird]' 'data.merge={pet:[cat,dog]}'

Its exit status is 0 if the data set can be trained on. ssd train takes the same keys.
""",
    "anchors": f"""\
usage: ssd anchors [-m] [KEY=VALUE ...]

  ssd anchors data.root=DIR                    how well the default boxes fit the labels
  ssd anchors -m data.root=DIR anchors.k=1,3,6 anchors.zoom=2,3,4
  ssd anchors data.root=DIR fit=true out=fit   then: ssd train anchors=fit/anchors.yaml
  ssd anchors checkpoint=RUN prune=true        which boxes a trained detector can do without

  data.root=DIR        A data set's folder; only YOLO data needs its images
  fit=true             Propose sizes and ratios for each grid, and write anchors.yaml
  budget=N             With fit=true, choose each grid's k too, for at most N boxes
  prune=true           Write the fewest boxes that lose at most tolerance=0.005 of monitor=
  augmented=true       Use the boxes as they are after augmentation
  Other keys           experiment anchors anchors.* matcher matcher.* data.train data.val out

{_FLAGS}""",
    "report": """\
usage: ssd report SWEEP... [KEY=VALUE,... ...] [out=DIR]

  ssd report outputs/first                         rebuilds its report.html
  ssd report outputs/first outputs/more out=both   merges them; other seeds of a variant join its row
  ssd report outputs/first matcher=atss            only those variants
  ssd report outputs/first monitor=map_75          ranked by another metric, with no data or weights
  ssd report outputs/first baseline=3              each row's difference from row 3

  monitor=METRIC       map, map_50, map_75, mar_100, voc07_map; a size, as in map_small or
                       map_small_third; one class, as in ap_50/dog or voc07_ap/dog

It also writes table.md, table.tex, and scores.png, .svg and .pdf. A single run's folder will do for a sweep.
""",
    "compare": """\
usage: ssd compare COSTLY CHEAP... [KEY=VALUE,... ...] [out=DIR]

  ssd compare fine-tuned frozen labels             sweeps of the same settings
  ssd compare fine-tuned frozen nms.iou=0.45       one value of a key that only one of them sweeps

Gives each cheap sweep's rank correlation with the first, beside that between the first's seeds.
A sweep of ssd anchors will do for a cheap one. It needs at least five settings.
""",
    "promote": """\
usage: ssd promote SWEEP [top=N] [KEY=VALUE ...]

  ssd promote outputs/first top=3
  ssd promote outputs/first top=2 trainer.max_epochs=20 optimizer.lr=0.0002

Trains the best N variants (3 by default) on from their weights, with the backbone unfrozen,
for as long again as the sweep did. Its report gives their order before and after.
It takes the keys of ssd train.
""",
    "predict": """\
usage: ssd predict source=PATH [KEY=VALUE ...]

  ssd predict checkpoint=voc_mobile source=street.mp4    in real time, with the shipped MobileNet
  ssd predict checkpoint=voc_mobile source=0 show=true   a camera, in a window
  ssd predict checkpoint=RUN source=photos nms.score=0.5

  source=PATH          An image, a folder of images, a video, or a camera's number
  checkpoint=RUN       A run's folder, a .ckpt, .onnx or torchvision .pth file, or a name:
                       voc (the default, the most accurate), voc_mobile, ssd300_coco, ssdlite320_coco
  show=true            Play it in a window, dropping late frames; Q or Ctrl-C ends it
  nms.score=0.01       For detections that will be scored; the default suits viewing
  out=DIR              Gets annotated/ and detections.json, in COCO's results form
  Other keys           nms=soft nms.iou nms.top nms.candidates device bfloat16 trust
""",
    "export": """\
usage: ssd export [KEY=VALUE ...]

  ssd export checkpoint=RUN out=deploy        writes deploy/detector.onnx
  ssd export checkpoint=RUN nms.score=0.4     with that threshold as its default

Normalisation, decoding and NMS are inside, and the batch may be of any size. The file is checked
against torch before it is written. ssd predict and ssd eval take it as their checkpoint.
""",
    "explain": """\
usage: ssd explain [KEY=VALUE ...]

  ssd explain data.root=DIR anchors.k=6        grids, default boxes, matches, an augmented batch
  ssd explain checkpoint=RUN image=000012      also the decoded boxes, and before and after NMS

  image=NAME           An image's id or file name; by default one with a few objects
  split=NAME           The split that has it: val by default
  score=0.3            The lowest score in the picture of NMS; by default that of the best F1
  Other keys           Those of ssd train
""",
    "lr": """\
usage: ssd lr [KEY=VALUE ...]

  ssd lr experiment=tutorial data.root=DIR

Trains for steps=100 steps at a growing rate, plots the loss, and suggests optimizer.lr.
It takes the keys of ssd train.
""",
    "cache": """\
usage: ssd cache [clear=true]

  ssd cache                lists the cached feature maps of frozen backbones
  ssd cache clear=true     removes them and detectors' cached graphs, which is safe even while a training runs

They are in the user's cache folder (XDG_CACHE_HOME), and data.cache_gb caps their size.
""",
}
