"""From a log's bytes to clean lines."""
