"""The ways in which the probe sees a script: its imports, loops, lines and work."""
