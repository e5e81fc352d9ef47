"""Parse SQL into typed expressions, and compile those for an engine. Nothing here reads data."""
