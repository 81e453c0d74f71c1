"""Finds what slows a PyTorch script, patches it, and proves the patch."""
