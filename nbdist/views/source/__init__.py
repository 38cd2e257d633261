"""The Source pane: a file with the ranks marked in it, their stacks, and their variables."""
