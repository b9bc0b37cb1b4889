"""The real Codex, Claude Code and opencode, against a scripted model and against the real SmolLM3."""

import re
import shutil
from itertools import count, pairwise

import pytest

from tests.support.coding_agents import ClaudeCode, Codex, Opencode
from tests.support.engine import Engine
from tests.support.models import downloaded
from tests.support.scripted_server import Scripted
from tests.support.server import ROOT, Server
from tests.support.templates import template

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

KEY = "secret"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
CONTEXT = 100_000  # The tiny model's tokens are bytes.


def xml_call(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def steps(kind, notes, picture):
    """The calls with which each agent reads a file, looks at an image and edits the file."""
    return {
        Codex: [
            xml_call("exec_command", cmd=f"cat {notes}"),
            xml_call("view_image", path=picture),
            xml_call("exec_command", cmd=f"sed -i s/teal/mauve/ {notes}"),
        ],
        ClaudeCode: [
            xml_call("Read", file_path=notes),
            xml_call("Read", file_path=picture),
            xml_call("Edit", file_path=notes, old_string="teal", new_string="mauve"),
            xml_call("ToolSearch", query="select:WebFetch"),
        ],
        Opencode: [
            xml_call("read", filePath=notes),
            xml_call("read", filePath=picture),
            xml_call("edit", filePath=notes, oldString="teal", newString="mauve"),
        ],
    }[kind]


def scripted(tiny):
    engine = Engine(tiny(max_position_embeddings=CONTEXT, num_hidden_layers=1), kv_cache_tokens=CONTEXT)
    return Scripted(engine, api_key=KEY, chat_template=template("qwen3_8"))


@pytest.mark.parametrize("kind", [Codex, ClaudeCode, Opencode])
def test_an_agent_reads_a_file_looks_at_an_image_and_edits_the_file(tiny, tmp_path, kind):
    with scripted(tiny) as server:
        agent = kind(tmp_path, server.url, KEY, "tiny")
        notes, picture = agent.project / "notes.txt", agent.project / "picture.png"
        notes.write_text("The door is teal.\n")
        shutil.copy(ROOT / "docs/learning.png", picture)
        answers = [*steps(kind, notes, picture), "The door is repainted."]

        def answer(prompt):
            if "<tools>" not in prompt:  # It asks for a title.
                return "Hm.\n</think>\n\nA door"
            return f"Next.\n</think>\n\n{answers[prompt.count('</tool_response>')]}"

        server.say(answer)
        assert agent.ask("Repaint the door.").endswith("The door is repainted.")
    assert notes.read_text() == "The door is mauve.\n"
    turns = [prompt for prompt in server.prompts if "<tools>" in prompt]
    assert len(turns) == len(answers) and "The door is teal." in turns[1]
    # opencode itself keeps an image from a model that its config does not say can see.
    assert ("does not support image" if kind is Opencode else "[An image was left out") in turns[2]
    assert all(later.startswith(earlier) for earlier, later in pairwise(turns))


@pytest.mark.parametrize("kind", [Codex, ClaudeCode, Opencode])
def test_an_agent_does_not_run_a_call_that_was_cut_and_goes_on(tiny, tmp_path, kind):
    with scripted(tiny) as server:
        agent = kind(tmp_path, server.url, KEY, "tiny")
        notes = agent.project / "notes.txt"
        whole = {
            Codex: xml_call("exec_command", cmd=f"touch {notes} CUT"),
            ClaudeCode: xml_call("Write", file_path=notes, content="All CUT"),
            Opencode: xml_call("write", filePath=notes, content="All CUT"),
        }[kind]
        answers = iter([whole.partition("CUT")[0]])
        server.say(
            lambda prompt: (
                "Hm.\n</think>\n\n" + (next(answers, "Sorry.") if "<tools>" in prompt else "A title")
            )
        )
        agent.ask("Write notes.")
        assert agent.ask("Go on.", again=True).endswith("Sorry.")
    assert not notes.exists()


@pytest.mark.parametrize("kind", [Codex, ClaudeCode, Opencode])
def test_an_agent_that_knows_the_context_summarises_before_it_is_full(tiny, tmp_path, kind):
    with scripted(tiny) as server:
        agent, files = kind(tmp_path, server.url, KEY, "tiny", CONTEXT), count()

        def answer(prompt):
            if "SUMMED UP" in prompt:
                return "Hm.\n</think>\n\nI have read enough."
            if "<tools>" not in prompt or re.search("CHECKPOINT COMPACTION|<summary> block", prompt):
                return "Hm.\n</think>\n\n<summary>SUMMED UP</summary>"
            page = agent.project / f"{next(files)}.txt"
            page.write_text(f"{'Many words. ' * 10}\n" * 40)
            return f"Next.\n</think>\n\n{steps(kind, page, page)[0]}"

        server.say(answer)
        assert agent.ask("Read on.").endswith("I have read enough.")
    assert next(files) > 2 and max(len(prompt.encode()) for prompt in server.prompts) < CONTEXT


@pytest.fixture(scope="module")
def smol3():
    downloaded(SMOL3)
    args = {"model": SMOL3, "speculative_config": {"method": "suffix"}}
    with Server(args, OUTRIDER_API_KEY=KEY, RAY_OVERRIDE_RESOURCES="{}").ready() as server:
        yield server


@pytest.mark.parametrize("kind", [Codex, ClaudeCode])
def test_a_real_model_answers_and_finds_the_first_turn_in_its_cache(smol3, tmp_path, kind):
    agent, counts = kind(tmp_path, smol3.url, KEY, SMOL3), [smol3.stats()["tokens"]]
    for again, country in ((False, "France"), (True, "Italy")):
        answer = agent.ask(f"What is the capital of {country}? Use no tool, and answer in one word.", again)
        counts.append(smol3.stats()["tokens"])
        print(kind.__name__, repr(answer), counts[-1])
        # The agents sample, so a small model may name the wrong city.
        assert re.fullmatch(r"\W*[A-Z][a-z]+\W*", answer)
    before, first, second = counts
    assert second["cached"] - first["cached"] >= 0.9 * (first["prompt"] - before["prompt"]) > 5000
