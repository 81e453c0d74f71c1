"""Follows the tensors of a weighing, and shrinks a job that is too large to run."""
