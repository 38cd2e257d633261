"""Two runs compared, as text, as HTML and as curves."""
