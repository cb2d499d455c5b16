"""The journal, the result model that is derived from it, and importers."""
