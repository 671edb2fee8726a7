"""The Hydra configs, installed as `ssd_lightning.conf`."""
