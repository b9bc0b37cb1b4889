"""The engine, free of Ray: rounds, statistics and the native model runner."""
