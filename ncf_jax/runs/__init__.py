"""The run folder, and the only calls to Orbax."""
