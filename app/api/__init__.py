"""Turns a validated request into generations, and their outputs into a response. Read `service.py` first."""
