"""Runs inside the user's process. Standard library only, plus torch once the script has imported it.

`bootstrap.py` loads this package under another name, so imports within it are relative.
"""
