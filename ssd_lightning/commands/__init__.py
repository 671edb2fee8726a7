"""What each command makes of its jobs before any of them runs, and what it says of them afterwards."""
