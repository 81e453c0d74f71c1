"""One file for each kind of evidence, on the API of `collector.py`."""
