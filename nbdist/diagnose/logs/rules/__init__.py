"""From a parsed run to its verdict."""
