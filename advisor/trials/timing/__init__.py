"""Times two versions of a script against each other."""
