"""Renderers of a saved report."""
