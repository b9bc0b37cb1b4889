"""Splits streamed model output into reasoning, text and tool calls. Read `output_parser.py` first."""
