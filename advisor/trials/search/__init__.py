"""Chooses the fixes to recommend, within the budget."""
