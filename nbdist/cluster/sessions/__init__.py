"""One session for each kind of run: local, on other machines, or attached."""
