"""The runs that yield evidence about a script."""
