"""Finds a file that is read again in every step."""
