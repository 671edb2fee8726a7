_target_: ssd_lightning.model.TanhCoder
