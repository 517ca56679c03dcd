"""`ncf update`: new rows, a gate, a new run, and the move of a link."""
