"""The commands, each on one screen. The CLI and the API both call these."""
