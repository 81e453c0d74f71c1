"""Rules that make a job fit under a memory limit."""
