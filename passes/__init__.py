"""The passes: a folder for each, named as its flag, and what several of them share."""
