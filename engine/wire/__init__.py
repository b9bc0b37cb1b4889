"""The ZeroMQ transport between the roles, without Ray or torch. Read `protocol.py` first."""
