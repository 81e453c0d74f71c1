"""Keeps a run away from the user's files and accounts."""
