"""The request models of /v1/completions and /v1/chat/completions, and the limits on their fields."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, StrictInt, model_validator

from app.protocol.attachments import attachment_warnings, refuse_attachments
from app.protocol.body import Body, JsonBudget, Many, field_names, most_keys
from app.protocol.chat_messages import ChatMessage, HostedTool, NamedTool, OfferedTool, TextPart, Tool
from app.protocol.compat_fields import ALIASES, NO_EFFECT, UNSUPPORTED
from app.protocol.structured_outputs import ResponseFormat, Schema, StructuredOutputs
from proposers.options import Depth

MAX_CHOICES = 1024  # n, times the number of prompts
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_IDS = 1024  # in stop_token_ids and in logit_bias
MAX_TOOLS = 512
MAX_MESSAGES = 1 << 15
MAX_PROMPT_TOKENS = 1 << 21  # over all of a request's choices, since each sends its own copy to a router
MAX_ALLOWED_TOKEN_IDS = 1 << 16
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
_MOST_NAMED_FIELDS = 32
_LONGEST_FIELD_NAME = 100

Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class SpeculationParams(Body):
    model_config = ConfigDict(extra="forbid")

    num_speculative_tokens: Depth | None = None
    method: str | None = Field(default=None, max_length=128)
    tag: str | None = Field(default=None, max_length=64)
    learn: bool | None = Field(default=True, description="With false, no drafter learns from this request.")


class StreamOptions(Body):
    ignored_keys = frozenset({"include_obfuscation"})

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Many[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class GenerationBody(Body):
    """The fields that all generating routes share. An unknown field gets a warning, and is ignored."""

    ignored_keys = NO_EFFECT.union(UNSUPPORTED, ALIASES)

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)  # 0 means greedy.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)  # -1 asks for a random seed.
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Bias], Field(max_length=MAX_TOKEN_IDS), most_keys(MAX_TOKEN_IDS)] = {}
    allowed_token_ids: Many[int] | None = Field(None, min_length=1, max_length=MAX_ALLOWED_TOKEN_IDS)
    bad_words: Many[Annotated[str, Field(max_length=MAX_BAD_WORD_LENGTH)]] = Field(
        [], max_length=MAX_BAD_WORDS
    )
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)  # -1 sets no limit.
    prompt_logprobs: int | None = Field(None, ge=0)
    stop: Stop | Annotated[Many[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Many[int] = Field([], max_length=MAX_TOKEN_IDS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**63), lt=2**63)  # A lower value is more urgent.
    cache_salt: str = Field("", max_length=256)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    speculation: SpeculationParams = SpeculationParams()
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    # SGLang's names
    regex: str | None = None
    ebnf: str | None = None
    # llama-server's names
    json_schema: Schema | None = None
    grammar: str | None = None
    n_predict: int | None = Field(None, ge=-2)  # A negative value means the rest of the context.
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int = -1

    _unknown_fields: list[str] = PrivateAttr([])

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name, harmless in UNSUPPORTED.items():
            if name not in field_names(cls) and values.get(name) is not None and values[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        structure = values.get("structured_outputs")
        inner = structure.get("json") if isinstance(structure, dict) else None
        for schema in (values.get("guided_json"), values.get("json_schema"), inner):
            if isinstance(schema, str):
                JsonBudget("A schema").spend(schema.encode(errors="replace"))
        format = values.get("response_format")  # llama-server takes a schema directly in this object.
        if isinstance(format, dict) and format.get("schema") and format.get("type") != "text":
            values = values | {"response_format": {"json_schema": format, **format, "type": "json_schema"}}
        given = {name: value for name, value in values.items() if value is not None}  # null means default.
        return {ours: given[theirs] for theirs, ours in ALIASES.items() if theirs in given} | given

    @model_validator(mode="wrap")
    @classmethod
    def _note_unknown_fields(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        body = validate(values)
        if isinstance(values, dict):
            body._unknown_fields = list(islice(body.unknown_keys(values), _MOST_NAMED_FIELDS))
        return body

    def warnings(self) -> Iterator[str]:
        """Yields a warning for each thing that the request asks for and does not get."""
        for name in self._unknown_fields:
            yield f"The field {name[:_LONGEST_FIELD_NAME]!r} is not known, and was ignored."

    @model_validator(mode="after")
    def _check_structure(self) -> Self:
        if len(self._structures()) > 1:
            raise ValueError(
                "give only one of response_format, structured_outputs, json_schema, grammar, "
                "regex, ebnf and the guided_ fields"
            )
        return self

    @model_validator(mode="after")
    def _take_llama_server_names(self) -> Self:
        if self.n_predict == 0:
            raise ValueError("n_predict must be at least 1, or -1 for the rest of the context")
        if self.n_predict is not None:
            self.max_tokens = self.n_predict if self.n_predict > 0 else None
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                raise ValueError("repeat_penalty and repetition_penalty differ")
            self.repetition_penalty = self.repeat_penalty
        if self.repeat_last_n != -1 and self.repetition_penalty not in (None, 1):
            raise ValueError("repeat_last_n must be -1: the penalty applies to the whole context")
        return self

    def _structures(self) -> list[StructuredOutputs]:
        format = self.response_format
        asked: list[tuple[str, Any]] = [
            ("json", self.guided_json),
            ("regex", self.guided_regex),
            ("choice", self.guided_choice),
            ("grammar", self.guided_grammar or None),
            ("json", self.json_schema),
            ("grammar", self.grammar or None),
            ("regex", self.regex or None),
            ("grammar", self.ebnf or None),
        ]
        if format.type == "json_object":
            asked.append(("json_object", True))
        given = [StructuredOutputs.model_validate({key: value}) for key, value in asked if value is not None]
        if format.type == "json_schema" and (named := format.json_schema):
            given.append(StructuredOutputs(json=named.json_schema, strict=bool(named.strict)))
        return [*given, self.structured_outputs] if self.structured_outputs else given

    @property
    def structure(self) -> StructuredOutputs | None:
        return next(iter(self._structures()), None)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def num_logprobs(self) -> int | None:
        """How many top log-probabilities to report beside each token's own, or None to report nothing."""
        raise NotImplementedError

    @property
    def num_prompt_logprobs(self) -> int | None:
        """Like `num_logprobs`, for the prompt's tokens."""
        return self.prompt_logprobs


class CompletionBody(GenerationBody):
    extra_values: ClassVar[int] = MAX_PROMPT_TOKENS

    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1, unless echo is set")
        return self

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def num_prompt_logprobs(self) -> int | None:
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in asked if count is not None), default=None)


class ChatBody(GenerationBody):
    messages: Many[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, max_length=32)
    offered_tools: Many[OfferedTool] = Field([], max_length=MAX_TOOLS, alias="tools")
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    web_search_options: Any = None

    @property
    def tools(self) -> list[Tool]:
        return [tool for tool in self.offered_tools if isinstance(tool, Tool)]

    @property
    def from_agent(self) -> bool:
        """True if the chat offers tools or has called some. An agent then writes much of it, not a person."""
        return bool(self.offered_tools) or any(message.tool_calls for message in self.messages)

    @model_validator(mode="after")
    def _check_attachments(self) -> Self:
        if self.messages and not self.from_agent:
            refuse_attachments(self.messages[-1].content, f"messages.{len(self.messages) - 1}.content")
        return self

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from (tool.warning for tool in self.offered_tools if isinstance(tool, HostedTool))
        if self.web_search_options is not None:
            yield HostedTool(type="web_search_options").warning
        yield from attachment_warnings(message.content for message in self.messages)

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
