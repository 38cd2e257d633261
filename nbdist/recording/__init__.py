"""A run's events in a file. docs/recordings.md describes the format."""
