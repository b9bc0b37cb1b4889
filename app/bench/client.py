"""Times one streamed request to an OpenAI-compatible server."""

import hashlib
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import httpx
from httpx_sse import aconnect_sse
from pydantic import BaseModel

from app.files.prompt import Prompt
from app.server_client import RemoteError, base_url, key_headers


class BenchSettings(BaseModel):
    max_tokens: int = 128
    temperature: float = 0.0
    concurrency: int = 1
    ignore_eos: bool = False
    reuse_prefill: bool = False
    completions: bool = False


class RequestMeasurement(BaseModel):
    """The timing and token counts of one request, as a report stores them."""

    arm: str
    category: str
    prompt: str  # A digest, as is `answer`, since a report holds no text.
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
    """One variant under comparison: a server, and the speculation settings that its requests carry."""

    name: str
    url: str  # up to and including /v1
    model: str
    owner: str  # `owned_by` in /v1/models, which tells the engine and so the extra fields it accepts.
    headers: dict[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


async def connect(name: str, url: str, model: str | None, api_key: str | None) -> Arm:
    base, headers = f"{base_url(url)}/v1", key_headers(api_key)
    try:
        async with httpx.AsyncClient(timeout=20) as http:
            response = await http.get(f"{base}/models", headers=headers)
        if response.status_code == 401:
            raise RemoteError(
                f"{base} needs the right key. --api-key or OUTRIDER_API_KEY gives one to --url."
            )
        if response.is_error:
            raise RemoteError(f"{base}/models answered {response.status_code}: {response.text[:200]}")
        listed = response.json()["data"][0]
        return Arm(name, base, model or listed["id"], listed.get("owned_by", ""), headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise RemoteError(f"Cannot reach {url}: {str(error) or type(error).__name__}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RemoteError(f"{base}/models lists no model. Is it an OpenAI-compatible server?") from None


def _body(arm: Arm, prompt: Prompt, settings: BenchSettings) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": arm.model,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": int(prompt.key[:7], 16),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if settings.completions or prompt.completion:
        body["prompt"] = prompt.text
    else:
        body |= {"messages": prompt.messages} | ({"tools": prompt.tools} if prompt.tools else {})
    if settings.ignore_eos:
        body["ignore_eos"] = True
    if not settings.reuse_prefill and arm.owner in ("outrider", "vllm"):
        body["cache_salt"] = uuid.uuid4().hex
    if not settings.reuse_prefill and arm.owner == "llamacpp":
        body["cache_prompt"] = False
    if arm.owner == "outrider":
        body["speculation"] = arm.fields | {"tag": prompt.category[:64]}
    return body


async def measure(
    http: httpx.AsyncClient, arm: Arm, prompt: Prompt, settings: BenchSettings
) -> RequestMeasurement:
    try:
        return await _measure(http, arm, prompt, settings)
    except httpx.HTTPError as error:
        raise RemoteError(f"{arm.name} failed: {str(error) or type(error).__name__}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise RemoteError(f"{arm.name} did not stream in OpenAI's format: {error}") from None


def _chunk_text(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    called = "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
    thought = delta.get("reasoning_content") or delta.get("reasoning")
    return choice.get("text") or delta.get("content") or thought or called


async def _measure(
    http: httpx.AsyncClient, arm: Arm, prompt: Prompt, settings: BenchSettings
) -> RequestMeasurement:
    body = _body(arm, prompt, settings)
    url = arm.url + ("/completions" if "prompt" in body else "/chat/completions")
    pieces, times = [], []
    last: dict[str, Any] = {}
    began = time.perf_counter()
    async with aconnect_sse(http, "POST", url, json=body, headers=dict(arm.headers)) as events:
        if (response := events.response).is_error:
            await response.aread()
            raise RemoteError(f"{arm.name} answered {response.status_code}: {response.text[:300]}")
        async for event in events.aiter_sse():
            if event.data.strip() in ("", "[DONE]"):
                continue
            chunk = event.json()
            if chunk.get("error"):
                raise RemoteError(f"{arm.name} failed: {chunk['error']}")
            last |= {key: chunk[key] for key in ("usage", "metrics") if chunk.get(key)}
            for choice in chunk.get("choices") or ():
                if (text := _chunk_text(choice)) or choice.get("finish_reason"):
                    pieces.append(text)
                    times.append(time.perf_counter())
    if not times:
        raise RemoteError(f"{arm.name} streamed nothing.")
    usage, speculation = last.get("usage", {}), last.get("metrics", {}).get("speculative_decoding") or {}
    return RequestMeasurement(
        arm=arm.name,
        category=prompt.category,
        prompt=prompt.key,
        answer=hashlib.sha256("".join(pieces).encode(errors="replace")).hexdigest()[:12],
        prompt_tokens=usage.get("prompt_tokens"),
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        tokens=usage.get("completion_tokens") or sum(map(bool, pieces)),  # Else a chunk is a token.
        first_token_seconds=times[0] - began,
        decode_seconds=times[-1] - times[0],
        drafts=speculation.get("num_spec_steps", 0),
        accepted=speculation.get("num_accepted_draft_tokens", 0),
    )
