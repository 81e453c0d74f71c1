"""From what the user typed, and from `pyproject.toml`, to what is run."""
