"""The `ssd` command. Only this package knows about Hydra."""
