"""Reads live objects: frames, tensors, source code and the GPU."""
