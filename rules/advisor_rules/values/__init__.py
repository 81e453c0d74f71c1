"""Waste that shows in the values on the tape, however the code is spelled."""
