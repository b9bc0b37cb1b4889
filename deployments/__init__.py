"""The Ray shells around the engine, with placement and supervision."""
