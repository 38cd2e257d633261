"""The rules for a job that nbdist did not start: on readings of its processes, and on its dumps."""
