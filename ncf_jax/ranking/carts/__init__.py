"""What goes into the same basket as the items of a cart."""
