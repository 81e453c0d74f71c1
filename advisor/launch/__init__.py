"""Starts, isolates, pauses and ends runs of the user's script."""
