"""The parts of a gate run: lock step, fast-forward, and the record of what the job leaves behind."""
