"""The life of a run: its plan, launch, training, checkpoints and folder."""
