"""The hooks that find stages, and what can be done at a pause."""
