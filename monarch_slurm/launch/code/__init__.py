"""Freezes the code of a launch: the files, their git commit, and the packages."""
