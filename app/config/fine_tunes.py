"""The config keys for fine-tunes and trainers: admin routes, adapters, updates, logprobs and priorities."""

import os
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from engine.model.spec import LogprobsMode
from proposers.options import Count, Settings


def is_dev_mode() -> bool:
    """Whether vLLM's switch for the admin routes is on."""
    return os.environ.get("VLLM_SERVER_DEV_MODE", "").strip().lower() in ("1", "true")


class WeightTransferConfig(Settings):
    backend: Literal["nccl", "gloo"] = "nccl"


class FineTuneConfig(BaseModel):
    admin_routes: bool = Field(
        default_factory=is_dev_mode,
        description="Turn on the routes that change the server. So does VLLM_SERVER_DEV_MODE=1.",
    )
    enable_lora: bool = Field(False, description="Serve LoRA adapters.")
    lora_modules: list[str] = Field([], description="Adapters to load at the start, each as NAME=PATH.")
    max_loras: Count = Field(4, description="How many different adapters may share a pass.")
    max_lora_rank: Count = Field(16, le=512, description="The highest rank that an adapter may have.")
    weight_transfer_config: WeightTransferConfig | None = Field(
        None, description='Take weights from a trainer, as in {"backend": "nccl"}.'
    )
    enable_sleep_mode: bool = Field(False, description="Let /sleep free the target's memory.")
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs", description="raw_logprobs, processed_logprobs, raw_logits or processed_logits."
    )
    max_logprobs: int = Field(
        20, ge=-1, strict=True, description="The most alternatives for a token, or -1 for the vocabulary."
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        "fcfs", description="fcfs, or priority: a request's lower priority goes first."
    )

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each adapter in `lora_modules`, by its name."""
        return {name: path for name, _, path in (each.partition("=") for each in self.lora_modules)}

    @property
    def serves_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        return lora_pairs(value)

    @field_validator("lora_modules")
    @classmethod
    def _check_pairs(cls, pairs: list[str]) -> list[str]:
        names = [pair.partition("=")[0] for pair in pairs]
        for name, pair in zip(names, pairs, strict=True):
            if not (name and pair.partition("=")[2]):
                raise ValueError(f"{pair!r} is not NAME=PATH")
            if names.count(name) > 1:
                raise ValueError(f"{name!r} names more than one adapter")
        return pairs


def lora_pairs(modules: Any) -> list[Any]:
    """Turns vLLM's other form, an object with a name and a path, into NAME=PATH."""
    listed = modules if isinstance(modules, list) else [] if modules is None else [modules]
    return [
        f"{each.get('name', '')}={each.get('path', '')}" if isinstance(each, dict) else each
        for each in listed
    ]
