"""What each command does with a group of run folders."""
