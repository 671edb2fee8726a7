"""From resolved configs to run folders: build, train, score, save and log."""
