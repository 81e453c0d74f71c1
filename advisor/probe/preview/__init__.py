"""Runs a script that demands a GPU on the CPU."""
