"""The makers' chat templates, which the trl package ships. It is not imported, and needs no dependencies."""

from importlib.metadata import distribution


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")
