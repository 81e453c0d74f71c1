"""Rules about graphs that are built for nothing, or kept too long."""
