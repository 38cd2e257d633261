"""Breakpoints, moving line by line, and showing the source and variables of a pause."""
