"""Codex, Claude Code and opencode as npm installs them, each in a home of its own."""

import json
import os
import subprocess

import pytest

from tests.support.server import ROOT, free_port

PROGRAMS = ROOT / ".tools/agents/node_modules/.bin"


class Agent:
    """It is told the server's URL, the key and the model's name, and may edit its project's files."""

    program: str

    def __init__(self, home, url, key, model, patient=False):
        """A `patient` agent waits an hour for an answer."""
        if not (PROGRAMS / self.program).exists():
            pytest.skip(f"{self.program} is not installed; `make setup-agents` installs it")
        self.project = home / "project"
        self.project.mkdir(parents=True)
        # The agents also call their makers. That goes to a proxy's port on which nothing listens.
        nowhere = f"http://127.0.0.1:{free_port()}"
        proxies = {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
        self._environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(self.project)}
        self._environment |= proxies | {name.upper(): value for name, value in proxies.items()}
        self._environment |= self.configure(home, url, key, model, patient)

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
    program = "codex"

    def configure(self, home, url, key, model, patient):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(
            f'model = "{model}"\nmodel_provider = "outrider"\n[model_providers.outrider]\n'
            f'name = "Outrider"\nbase_url = "{url}/v1"\nenv_key = "OUTRIDER_API_KEY"\n'
        )
        return {"OUTRIDER_API_KEY": key}

    def arguments(self, again):
        return [
            "exec",
            "--skip-git-repo-check",
            "--sandbox",
            "workspace-write",
            *["resume", "--last"] * again,
        ]


class ClaudeCode(Agent):
    program = "claude"

    def configure(self, home, url, key, model, patient):
        settings = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": key, "ANTHROPIC_MODEL": model}
        return settings | ({"API_TIMEOUT_MS": "3600000"} if patient else {})

    def arguments(self, again):
        return ["--permission-mode", "acceptEdits", *["--continue"] * again, "-p"]


class Opencode(Agent):
    program = "opencode"

    def configure(self, home, url, key, model, patient):
        options = {"baseURL": f"{url}/v1", "apiKey": key}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model: {}}}
        config = {"model": f"outrider/{model}", "provider": {"outrider": provider}}
        (self.project / "opencode.json").write_text(json.dumps(config))
        return {}

    def arguments(self, again):
        return ["run", *["--continue"] * again]
