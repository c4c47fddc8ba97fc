"""Writes JSON graphs. Both importers and the attention op are built on this."""
