"""Measures patched sources against the original, and checks that they train the same."""
