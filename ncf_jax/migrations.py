"""Brings each stored manifest up to the newest format as it is read, so that no other module knows an old one."""
