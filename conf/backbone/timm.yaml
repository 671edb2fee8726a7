_target_: ssd_lightning.model.TimmBackbone
name: vit_small_patch14_dinov2.lvd142m
pretrained: true
frozen: true
layers: null
freeze_at: 0 # how many of its first stages stay frozen when the rest trains
