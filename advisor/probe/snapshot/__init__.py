"""Stops a script late in its set-up, and lets forks of it go on, each with its own orders and patch."""
