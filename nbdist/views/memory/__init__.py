"""Views of what memory holds, and of estimates."""
