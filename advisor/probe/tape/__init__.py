"""Records the tape: which results reach anything, and which are the same in every step."""
