"""The study file: its schema, its validation, and the requests and releases that it can declare."""
