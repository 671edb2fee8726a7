_target_: ssd_lightning.data.Augment
