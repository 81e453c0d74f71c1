"""Edits to the user's sources: finding the place with LibCST, composing, showing and applying them."""
