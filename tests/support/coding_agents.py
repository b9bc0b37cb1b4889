"""Codex, Claude Code and opencode as npm installs them, each in a home of its own."""

import os
import re
import subprocess

import pytest

from tests.support.server import ROOT, free_port

PROGRAMS = ROOT / ".tools/agents/node_modules/.bin"


def recipe(heading, url, model, context):
    """The manual's settings for an agent. With no `context`, they are only the URL, key and model."""
    text = re.search(rf"(?s)### {heading}\n.*?```\w+\n(.*?)```", (ROOT / "docs/agents.md").read_text())[1]
    if not context:
        text = re.sub(r"(?m)^.*(65536|_DEFAULT_).*\n", "", text)
    text = text.replace("65536", str(context)).replace("HuggingFaceTB/SmolLM3-3B", model)
    return text.replace("http://127.0.0.1:8000", url)


class Agent:
    """It is set up as the manual says, and may edit its project's files."""

    program: str
    heading: str

    def __init__(self, home, url, key, model, context=None, **environment):
        if not (PROGRAMS / self.program).exists():
            pytest.skip(f"{self.program} is not installed; `make setup-agents` installs it")
        self.project = home / "project"
        self.project.mkdir(parents=True)
        # The agents also call their makers. That goes to a proxy's port on which nothing listens.
        nowhere = f"http://127.0.0.1:{free_port()}"
        proxies = {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
        self._environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(self.project)}
        self._environment |= proxies | {name.upper(): value for name, value in proxies.items()}
        self._environment |= environment | {"OUTRIDER_API_KEY": key}
        self.configure(home, recipe(self.heading, url, model, context), key)

    def ask(self, task, again=False):
        """The agent's last words. With `again`, it continues its last conversation."""
        done = subprocess.run(
            [PROGRAMS / self.program, *self.arguments(again), task],
            cwd=self.project,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


class Codex(Agent):
    program, heading = "codex", "Codex"

    def configure(self, home, settings, key):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(settings)

    def arguments(self, again):
        return [
            "exec",
            "--skip-git-repo-check",
            "--sandbox",
            "workspace-write",
            *["resume", "--last"] * again,
        ]


class ClaudeCode(Agent):
    program, heading = "claude", "Claude Code"

    def configure(self, home, settings, key):
        self._environment |= re.findall(r"export (\w+)=(.*)", settings.replace("$OUTRIDER_API_KEY", key))

    def arguments(self, again):
        return ["--permission-mode", "acceptEdits", *["--continue"] * again, "-p"]


class Opencode(Agent):
    program = heading = "opencode"

    def configure(self, home, settings, key):
        (self.project / "opencode.json").write_text(settings)

    def arguments(self, again):
        return ["run", *["--continue"] * again]
