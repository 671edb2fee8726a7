"""The callbacks that connect a Trainer to its group's members, run folders and process."""
