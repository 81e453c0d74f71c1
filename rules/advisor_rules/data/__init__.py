"""Rules about loading and batching data."""
