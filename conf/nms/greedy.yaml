# NMS never changes the weights: the best epoch is chosen under these defaults.
_target_: ssd_lightning.model.NMS
iou: 0.45
score: 0.01
candidates: 3000 # unless they are typed, these two grow where an image has over 100 objects
top: 200
