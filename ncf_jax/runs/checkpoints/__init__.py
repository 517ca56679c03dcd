"""Checkpoints: their files, their relation to a train state, saving in the background, and choosing one."""
