"""Rules about how the arithmetic is done."""
