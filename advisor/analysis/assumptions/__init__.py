"""What a fix may take as fixed, each with the search for a line that breaks it."""
