"""Checks that a drafter can learn online. It needs no torch, so a config is refused before models load."""

from engine.errors import ConfigError
from engine.model.kinds import LinearAttention
from engine.model.spec import DraftSpec


def check_learnable(spec: DraftSpec) -> None:
    if "clusters" in spec.settings:
        cause = "it is Gemma 4's assistant"
    elif any(isinstance(kind, LinearAttention) for kind in spec.model.kinds):
        cause = "it has layers of linear attention"
    else:
        return
    raise ConfigError(f"The draft {spec.model.name!r} cannot learn, because {cause}. Remove `learn`.")
