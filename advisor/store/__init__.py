"""A check's folder, and reading one back."""
