"""Finds the cheapest fixes with which a job stays under a memory limit, and proves them."""
