"""Prepares a chat request: renders its prompt, builds its grammar, and configures its output parser."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from app.chat import prompt_rendering
from app.chat.output_grammar import OutputGrammarBuilder
from app.chat.prompt_tokenizer import PromptTokenizer
from app.grammar import schema_rules
from app.parsers.output_parser import OutputParser, ParserConfig
from app.parsers.reasoning_formats import Phase, count_reasoning_tokens
from app.parsers.tools import ToolFormat
from app.parsers.tools.models.hermes import HERMES
from app.protocol.chat_messages import Function, NamedTool
from app.protocol.requests import ChatBody
from engine.errors import RequestError
from engine.requests.request import Generation
from engine.requests.thinking_budget import ThinkingBudget

_ENDING_TOKENS = 48  # of the prompt's end; more than any reasoning marker and the white space around it


@dataclass(frozen=True, slots=True)
class PreparedChat:
    """All that a chat request needs for generation and for parsing. Every chat API goes through one."""

    prompt: tuple[int, ...]
    grammar: str | None
    parser_config: ParserConfig
    ends: frozenset[int]  # the tool format's stop tokens, which a checkpoint may not list as EOS
    needs_special_tokens: bool  # True if a marker that the parser needs is a special token.
    thinking_budget: ThinkingBudget | None
    count_reasoning: Callable[[Sequence[int]], int]  # counts the reasoning tokens of an output
    warnings: tuple[str, ...] = ()  # what the request asks for and does not get

    def new_parser(self) -> OutputParser:
        return OutputParser(self.parser_config)

    def apply_to(self, generation: Generation) -> Generation:
        """Returns the generation with this chat's stop tokens, reasoning markers and thinking budget."""
        sampling, thinking, phase = generation.sampling, self.parser_config.thinking, self.parser_config.phase
        if thinking and phase != "answering":
            opening = thinking.opening if phase == "undecided" else ""
            generation = replace(generation, thinking=(opening, thinking.closing))
        return replace(
            generation,
            thinking_budget=self.thinking_budget,
            sampling=replace(sampling, stop_token_ids=sampling.stop_token_ids | self.ends),
            skip_special_tokens=generation.skip_special_tokens and not self.needs_special_tokens,
        )


def prepare(body: ChatBody, prompts: PromptTokenizer) -> PreparedChat:
    functions, thinking = _callable_functions(body), prompts.format.thinking
    forced = body.tool_choice not in ("auto", "none")
    if functions and not forced and not prompts.format.tools:
        raise RequestError(
            "This model writes tool calls in a format that is not supported. "
            'Use tool_choice "required", or set tool_call_parser if it writes one that is.',
            param="tools",
        )
    format = prompts.format.tools or HERMES
    warnings: list[str] = []
    text = prompt_rendering.as_text(body, prompts.format, format.write, warnings)
    prompt = prompts.encode(text, add_special_tokens=False)
    phase, continues = _phase(body, prompts, prompt)
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
    constraint = OutputGrammarBuilder(thinking, phase, prompts.markers, warnings)
    ends = [end for end in format.ends if end in prompts.markers]
    unlisted = [end for end in ends if prompts.markers[end] not in prompts.spec.eos_token_ids]

    grammar = None
    if forced or body.structure:
        replies = [constraint.calls(functions, format, several, unlisted)] if functions else []
        if body.structure and not forced:
            replies.append(constraint.answer(schema_rules.structure_rules(body.structure, warnings)))
        grammar = constraint.after_thinking(*replies)
    elif any(function.strict for function in functions):
        grammar = constraint.text_or_calls(functions, format, several, unlisted)

    markup = _markup(prompts, phase, format if functions else None)
    others = sorted(token for token in prompts.special_markers if token not in markup)
    needs_special_tokens = len(others) < len(prompts.special_markers)
    parser_config = ParserConfig(
        thinking=thinking,
        phase=phase,
        continues=continues,
        format=format if functions else None,
        parameters={function.name: function.parameters or {} for function in functions},
        most_calls=None if several else 1,
        # Before a constrained answer the reasoning is free text, so a tool call in it is only a draft.
        calls_in_thinking=not (forced or body.structure),
        hidden=tuple(others) if needs_special_tokens and body.skip_special_tokens else (),
    )
    stops = frozenset(prompts.markers[end] for end in ends if grammar or not body.ignore_eos)
    budget = thinking_budget(body.thinking_token_budget, prompts, phase, may_call=bool(functions))
    count = partial(count_reasoning_tokens, token_bytes=prompts.token_bytes, thinking=thinking, phase=phase)
    return PreparedChat(
        prompt, grammar, parser_config, stops, needs_special_tokens, budget, count, tuple(warnings)
    )


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools if not tool.function.withdrawn]
    choice = body.tool_choice
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise RequestError("tool_choice asks for a function that is not in tools.", param="tool_choice")
    return [] if choice == "none" else functions


def phase_after(prompt: tuple[int, ...], prompts: PromptTokenizer, begun: str = "") -> Phase:
    """The phase in which the output starts. `begun` is the assistant's text that the client supplied."""
    if not (thinking := prompts.format.thinking):
        return "answering"
    ending = prompt[-len(begun.encode(errors="replace")) - _ENDING_TOKENS :]
    (text,) = prompts.tokenizer.decode_batch([ending], skip_special_tokens=False)  # This releases the GIL.
    return thinking.phase_after(text, begun)


def thinking_budget(
    tokens: int, prompts: PromptTokenizer, phase: Phase, may_call: bool
) -> ThinkingBudget | None:
    """Returns None if the request sets no limit on reasoning tokens, or the model will not reason."""
    thinking = prompts.format.thinking
    if tokens < 0 or not thinking or phase == "answering":
        return None
    # If no tool call can follow, the answer's header is forced too, so that the model cannot reason again.
    forced = thinking.closing + thinking.after + ("" if may_call else thinking.before_answer[0])
    opening = thinking.opening if phase == "undecided" else ""
    return ThinkingBudget(tokens, opening, thinking.closing, prompts.encode_fragment(forced))


def _phase(body: ChatBody, prompts: PromptTokenizer, prompt: tuple[int, ...]) -> tuple[Phase, bool]:
    """Returns the phase in which the output starts, and whether it continues text that the client began."""
    if not (thinking := prompts.format.thinking):
        return "answering", body.continue_final_message
    begun = body.messages[-1].text if body.continue_final_message else ""
    continues = not begun.rstrip().endswith(thinking.opening) and bool(begun.strip())
    return phase_after(prompt, prompts, begun), continues


def _markup(prompts: PromptTokenizer, phase: Phase, format: ToolFormat | None) -> str:
    """Returns a string that contains every marker which the output parser must see."""
    thinking = prompts.format.thinking
    thinks = thinking.markup if thinking and (thinking.anywhere or phase != "answering") else ""
    return thinks + (format.markup if format else "")
