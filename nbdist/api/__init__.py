"""The public calls, and the objects that they return. docs/reference.md lists every name."""
