"""One importer for each source format, and the walker that they share."""
