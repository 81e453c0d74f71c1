"""Starts, runs and ends the processes of one run."""
