"""Work on positions of a sequence that add nothing to the result."""
