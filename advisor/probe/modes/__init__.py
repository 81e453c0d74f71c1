"""One module for each kind of run. Each has `observe(session)`, which returns its observer."""
