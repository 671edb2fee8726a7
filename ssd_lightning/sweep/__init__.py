"""From a command's jobs to its table: check, plan, launch, collect."""
