_target_: ssd_lightning.model.SSDCoder
centre_variance: 0.1
size_variance: 0.2
