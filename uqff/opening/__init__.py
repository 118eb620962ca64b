"""Opening: tell the format, find the siblings, apply the layout."""
