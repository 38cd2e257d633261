"""The kernel's sockets, and how nodes prove who they are."""
