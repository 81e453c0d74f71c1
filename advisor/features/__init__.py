"""Recordings and profiler traces, turned into evidence."""
