"""Reads a job that nbdist did not start: its processes from outside, or the files that it left."""
