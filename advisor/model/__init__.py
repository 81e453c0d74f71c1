"""The records that join the stages."""
