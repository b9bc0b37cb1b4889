"""Times one streamed request to an OpenAI-compatible server."""

import hashlib
import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import httpx
from pydantic import BaseModel

from app.bench.errors import BenchError
from app.bench.prompts import Prompt


class Settings(BaseModel):
    max_tokens: int = 128
    temperature: float = 0.0
    concurrency: int = 1
    ignore_eos: bool = False
    reuse_prefill: bool = False
    completions: bool = False


class Sample(BaseModel):
    arm: str
    category: str
    prompt: str  # a digest: reports carry no text
    answer: str
    prompt_tokens: int | None
    cached_tokens: int
    tokens: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    drafts: int
    accepted: int


@dataclass(frozen=True, slots=True)
class Arm:
    """A server, and how it is asked."""

    name: str
    url: str  # up to and including /v1
    model: str
    owner: str  # which engine it is, and so which fields it understands
    headers: dict[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


async def connect(name: str, url: str, model: str | None, api_key: str | None) -> Arm:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        async with httpx.AsyncClient(timeout=20) as http:
            response = await http.get(f"{base}/models", headers=headers)
        if response.is_error:
            raise BenchError(f"{base}/models answered {response.status_code}: {response.text[:200]}")
        listed = response.json()["data"][0]
        return Arm(name, base, model or listed["id"], listed.get("owned_by", ""), headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BenchError(f"Cannot reach {url}: {error or type(error).__name__}") from None
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{base}/models lists no model. Is it an OpenAI-compatible server?") from None


def _body(arm: Arm, prompt: Prompt, settings: Settings) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": arm.model,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": int(prompt.key[:7], 16),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body |= (
        {"prompt": prompt.text}
        if settings.completions
        else {"messages": [{"role": "user", "content": prompt.text}]}
    )
    if settings.ignore_eos:
        body["ignore_eos"] = True
    if not settings.reuse_prefill and arm.owner in ("outrider", "vllm"):
        body["cache_salt"] = uuid.uuid4().hex
    if not settings.reuse_prefill and arm.owner == "llamacpp":
        body["cache_prompt"] = False
    if arm.owner == "outrider":
        body["speculation"] = arm.fields | {"tag": prompt.category[:64]}
    return body


async def measure(http: httpx.AsyncClient, arm: Arm, prompt: Prompt, settings: Settings) -> Sample:
    url = arm.url + ("/completions" if settings.completions else "/chat/completions")
    pieces, times = [], []
    last: dict[str, Any] = {}
    began = time.perf_counter()
    try:
        async with http.stream(
            "POST", url, json=_body(arm, prompt, settings), headers=arm.headers
        ) as response:
            if response.is_error:
                await response.aread()
                raise BenchError(f"{arm.name} answered {response.status_code}: {response.text[:300]}")
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise BenchError(f"{arm.name} failed: {chunk['error']}")
                last |= {key: chunk[key] for key in ("usage", "metrics") if chunk.get(key)}
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
                    if text or choice.get("finish_reason"):
                        pieces.append(text)
                        times.append(time.perf_counter())
    except (httpx.HTTPError, ValueError) as error:
        raise BenchError(f"{arm.name} failed: {error or type(error).__name__}") from None
    if not times:
        raise BenchError(f"{arm.name} streamed nothing.")
    usage, speculation = last.get("usage", {}), last.get("metrics", {}).get("speculative_decoding") or {}
    return Sample(
        arm=arm.name,
        category=prompt.category,
        prompt=prompt.key,
        answer=hashlib.sha256("".join(pieces).encode(errors="replace")).hexdigest()[:12],
        prompt_tokens=usage.get("prompt_tokens"),
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        tokens=usage.get("completion_tokens") or sum(map(bool, pieces)),  # without usage, a chunk is a token
        first_token_seconds=times[0] - began,
        decode_seconds=times[-1] - times[0],
        drafts=speculation.get("num_spec_steps", 0),
        accepted=speculation.get("num_accepted_draft_tokens", 0),
    )
