"""The machinery one call below the loops: processes, modes, the optimizer and memory."""
