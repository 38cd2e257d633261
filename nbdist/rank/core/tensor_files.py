"""The functions that write and read files of tensors, and the argument that names the file."""

WRITERS = (("torch.serialization", "save", "f"), ("safetensors.torch", "save_file", "filename"))
READERS = (("torch.serialization", "load", "f"), ("safetensors.torch", "load_file", "filename"))
