"""Reads a notebook as Python, for the probe and for patching alike. Standard library only."""
