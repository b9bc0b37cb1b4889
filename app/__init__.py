"""What people touch: the config, the HTTP API and the command line."""
