"""The ops, with what is known about each: a folder for each dialect."""
