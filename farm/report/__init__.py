"""Views of a build's journal."""
