"""The help screens."""

GENERAL = """\
usage: ssd COMMAND [-m] [KEY=VALUE ...]

Train, sweep and score single-shot detectors.

  ssd train    Train one detector, or with -m a sweep of them together
  ssd eval     Score a checkpoint, or another detector's saved detections
  ssd cache    List or clear the cache of frozen backbones' maps

  ssd train -m anchors.k=1,4 matcher.threshold=0.4,0.5     a first sweep, on generated data
  ssd train --help                                         a command's keys and examples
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

  data.root=DIR        A VOC or COCO folder, or a COCO JSON file
  out=DIR              Where results go; the same command with the same out resumes
  experiment=          fast, tutorial, ssd300, ssd512, mobilenet_v1, ssdlite320
  matcher=             ssd, atss, task_aligned
  loss=                multibox, bce, focal, quality_focal
  head=                fused, plain, depthwise, tutorial
  augment=             maps, ssd, tutorial, none
  logger=              wandb, csv, tensorboard
  Common keys          anchors.grids anchors.k anchors.zoom matcher.threshold nms.iou
                       backbone.name backbone.frozen data.size data.batch_size
                       optimizer.lr trainer.max_epochs trainer.devices seed dry_run

{_FLAGS}""",
    "eval": f"""\
usage: ssd eval [-m] [KEY=VALUE ...]

  ssd eval checkpoint=RUN split=test
  ssd eval -m checkpoint=RUN nms.iou=0.3,0.45,0.6 nms.score=0.01,0.1     one forward pass
  ssd eval detections=results.json data.root=DIR split=test

  checkpoint=RUN       A run's folder or its best.ckpt; its config is the starting point
  detections=PATH      COCO results JSON, or a folder of the VOC devkit's text files
  split=NAME           val (the default), test, or any split of the data set
  out=DIR              Where results go
  trust=true           Let a checkpoint build classes that are not ours
  Other keys           data.* nms.* trainer.*

{_FLAGS}""",
    "cache": """\
usage: ssd cache [clear=true]

  ssd cache                lists the cached maps of frozen backbones
  ssd cache clear=true     removes them, which is safe even while a training runs

They are in the user's cache folder (XDG_CACHE_HOME), and data.cache_gb caps their size.
""",
}
