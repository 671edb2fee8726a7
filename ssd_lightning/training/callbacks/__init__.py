"""The callbacks that connect a Trainer to its group's run folders."""
