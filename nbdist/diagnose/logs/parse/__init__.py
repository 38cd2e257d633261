"""From clean lines to tracebacks, exits and progress."""
