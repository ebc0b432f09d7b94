"""Codex and opencode themselves, with a scripted model behind a real server.

They run with a home and an environment of their own, in a network that has only loopback.
"""

import json
import socket
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from support.local_server import MODEL_NAME
from support.network import Namespace, need_namespaces
from support.programs import ROOT, find_program
from support.scripted import scripted_server
from support.tool_templates import tools_in

pytestmark = pytest.mark.slow

PACKAGES = ROOT / ".tools/agents/node_modules"
TICKETS = [sys.executable, str(Path(__file__).with_name("ticket_server.py"))]
CONTEXT = 65536
NOTE = 'Zürich said "yes" } </tool_call> \\ twice.'
SUMMARY = "So far the log was read."


@pytest.fixture(scope="module")
def server(agent_model):
    need_namespaces()
    # Only the listener is in there: gRPC's threads belong to the process, wherever they began.
    with (
        closing(Namespace()) as namespace,
        scripted_server(
            agent_model,
            reasoning_parser="auto",
            engine={"device_cache": 2**26},
            new_socket=partial(namespace.call, socket.socket),
        ) as running,
    ):
        running.namespace = namespace
        yield running


class Agent:
    def __init__(self, server, home):
        self.server, self.home, self.project = server, home, home / "project"
        self.project.mkdir()
        self.prompts, self.summarized = [], []
        """Those of its turns, and those that asked for a summary."""

    def script(self, *turns):
        def reply(prompt):
            if self.asks_for_summary in prompt:
                self.summarized.append(prompt)
                return SUMMARY
            if "You are a title generator" in prompt:
                return "Title"
            self.prompts.append(prompt)
            turn = turns[len(self.prompts) - 1]
            return turn(prompt) if callable(turn) else turn

        self.server.reply_with(reply)

    def run(self, program, *arguments, status=0):
        """The events that it prints. Whatever it starts ends with it."""
        path = find_program(str(next(PACKAGES.glob(program), PACKAGES / program)))
        contained = [find_program("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
        done = subprocess.run(
            self.server.namespace.command(*contained, path, *arguments),
            env={"HOME": str(self.home), "PATH": "/usr/bin:/bin"},
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == status
        return [json.loads(line) for line in done.stdout.splitlines()]


class Codex(Agent):
    asks_for_summary = "CONTEXT CHECKPOINT COMPACTION"

    def configure(self, context):
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(f"""
            model = "{MODEL_NAME}"
            model_provider = "affix"
            model_context_window = {context}

            [model_providers.affix]
            name = "Affix"
            base_url = "{self.server.url}/v1"

            [mcp_servers.tickets]
            command = "{TICKETS[0]}"
            args = ["{TICKETS[1]}"]
            required = true
        """)

    def ask(self, *words, status=0):
        options = "--json", "--skip-git-repo-check", "--sandbox", "workspace-write"
        program = "@openai/codex-linux-*/vendor/*/bin/codex"
        self.events = self.run(program, "exec", *options, *words, status=status)
        items = [event["item"] for event in self.events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"]

    def shell(self, command):
        return call("exec_command", cmd=command)


class Opencode(Agent):
    asks_for_summary = "You are a context summarization agent"

    def configure(self, context):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.server.url}/v1"},
            "models": {MODEL_NAME: {"limit": {"context": context, "output": 4096}}},
        }
        settings = {
            "model": f"affix/{MODEL_NAME}",
            "provider": {"affix": provider},
            "mcp": {"tickets": {"type": "local", "command": TICKETS}},
        }
        (self.project / "opencode.json").write_text(json.dumps(settings))

    def ask(self, *words, status=0):
        program = "opencode-linux-*/bin/opencode"
        self.events = self.run(program, "run", "--format", "json", *words, status=status)
        return [event["part"]["text"] for event in self.events if event["type"] == "text"]

    def shell(self, command):
        return call("bash", command=command)


@pytest.fixture(params=[Codex, Opencode])
def agent(request, server, tmp_path):
    return request.param(server, tmp_path)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def get_ticket(prompt):
    """By whatever name the model is offered it."""
    names = [tool["function"]["name"] for tool in tools_in(prompt)]
    [name] = [name for name in names if name.endswith("get_ticket")]
    return call(name, number=7)


def write_log(agent, size):
    (agent.project / "log.txt").write_text(
        "The tide came in and went out once more\n" * (size // 40)
    )


def test_a_tool_loop_with_an_mcp_tool(agent):
    (agent.project / "a.txt").write_text("The lighthouse is red.")
    both = agent.shell("cat a.txt") + agent.shell(f"printf %s '{NOTE}' > b.txt")
    agent.configure(CONTEXT)
    agent.script(f"<think>\nTwo files.\n</think>\n\nLooking.\n{both}", get_ticket, "All done ✓")

    assert agent.ask("Tidy up.") == ["Looking.", "All done ✓"]

    assert (agent.project / "b.txt").read_text() == NOTE
    _, second, third = agent.prompts
    assert "Two files." in second and "The lighthouse is red." in second
    assert "Ticket 7: the ferry is late." in third
    # Each prompt goes on from the last, so that its KV is reused.
    assert third.startswith(second)


def test_a_compaction_near_the_end_of_the_context(agent):
    write_log(agent, 16_000)
    agent.configure(56_000 if isinstance(agent, Codex) else 48_000)
    agent.script(agent.shell("cat log.txt"), agent.shell("echo again"), "All done.")

    assert agent.ask("Read the log.")[-1] == "All done."

    assert "The tide came in" in agent.summarized[0]
    assert SUMMARY in agent.prompts[-1] and "The tide came in" not in agent.prompts[-1]


def test_codex_compacts_after_an_overflow(server, tmp_path):
    agent = Codex(server, tmp_path)
    write_log(agent, 9_000)  # Codex cuts a longer result short.
    agent.configure(4 * CONTEXT)
    agent.script(3 * agent.shell("cat log.txt"), "All done.")

    agent.ask("Read the log.", status=1)
    assert "ran out of room" in agent.events[-1]["error"]["message"]
    # After an overflow, it takes what was left of the stated context to be in use.
    limit = f"--config=model_auto_compact_token_limit={2 * CONTEXT}"
    assert agent.ask(limit, "resume", "--last", "Go on.") == ["All done."]

    assert len(agent.summarized) == 1 and SUMMARY in agent.prompts[-1]


def test_opencode_compacts_after_an_overflow(server, tmp_path):
    agent = Opencode(server, tmp_path)
    write_log(agent, 40_000)
    agent.configure(4 * CONTEXT)
    agent.script(agent.shell("cat log.txt"), "All done.")

    # It exits with 1 after any error, even one that it got over.
    assert agent.ask("Read the log.", status=1)[-1] == "All done."

    errors = [event["error"]["name"] for event in agent.events if event["type"] == "error"]
    assert errors == ["ContextOverflowError"]
    assert len(agent.summarized) == 1 and SUMMARY in agent.prompts[-1]
