"""An agent's conversation over some paragraphs, and the edits that agents make to theirs.

Tools and calls are written as text, in SmolLM2's and Hermes's way, so that any template takes them.
"""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from affix.engine.text.parts import Message

_TOOLS = {
    "read_file": ("Reads a file of the project.", "path"),
    "list_files": ("Lists the files in a folder, given by its whole path.", "folder"),
    "search": ("Searches the web.", "query"),
    "reply": ("Sends the user a short answer.", "text"),
    "open_calendar": ("Shows the meetings on a day, given as YYYY-MM-DD.", "date"),
    "open_ticket": ("Shows a ticket.", "number"),
}
_OTHER_TOOLS = ("translate", "summarize", "define", "spell_check", "count_words", "bookmark")
_PROJECTS = ("harbour", "atlas", "ledger", "orchard", "beacon", "meadow", "quarry", "lantern")
_CLEARED = "[Old tool output was cleared.]"


@dataclass(frozen=True, slots=True)
class Transcript:
    day: date
    folder: str
    ticket: int
    """What the first tool call returned."""
    files: tuple[tuple[str, str], ...]
    """The name and text of each that has been read."""
    added_tools: tuple[str, ...] = ()

    @classmethod
    def about(cls, paragraphs: Sequence[str], draw: random.Random) -> "Transcript":
        files = tuple((f"notes/{draw.randrange(10, 99)}.txt", text) for text in paragraphs)
        folder = f"/home/{draw.choice(_PROJECTS)}"
        day = date(2025, 1, 1) + timedelta(draw.randrange(365))
        return cls(day, folder, draw.randrange(1000, 9999), files)

    def messages(self, request: str) -> list[Message]:
        added = {name: (f"Runs {name} on a text.", "text") for name in self.added_tools}
        tools = [
            {"name": name, "description": about, "parameters": {argument: {"type": "string"}}}
            for name, (about, argument) in (added | _TOOLS).items()
        ]
        system = (
            "You are an assistant that acts by calling tools.\n"
            f"Today's date is {self.day}. The working folder is {self.folder}.\n"
            f"You have access to the following tools:\n<tools>{json.dumps(tools)}</tools>\n"
            "Answer every request with one call, in this form:\n"
            + _call("the tool's name", argument="its value")
        )
        turns = [("TICKET", f"Our current ticket is number {self.ticket}."), *self.files]
        messages, result = [Message("system", system)], ""
        for name, text in turns:
            messages.append(Message("user", f"{result}Read {name}."))
            messages.append(Message("assistant", _call("read_file", path=name)))
            result = f"<tool_response>\n{text}\n</tool_response>\n"
        return [*messages, Message("user", result + request)]

    @property
    def facts(self) -> dict[str, str]:
        """Requests whose right call holds a value that an edit may change."""
        return {
            "Open today's calendar.": str(self.day),
            "List the files in the working folder.": self.folder,
            "What is the number of our current ticket?": str(self.ticket),
        }


def _call(name: str, /, **arguments: str) -> str:
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>"


def _move_on(transcript: Transcript, draw: random.Random) -> Transcript:
    folders = sorted({f"/home/{name}" for name in _PROJECTS} - {transcript.folder})
    day = transcript.day + timedelta(draw.randrange(1, 90))
    return replace(transcript, day=day, folder=draw.choice(folders))


def _add_tool(transcript: Transcript, draw: random.Random) -> Transcript:
    """It takes the place of one that was added before."""
    others = sorted(set(_OTHER_TOOLS) - set(transcript.added_tools))
    return replace(transcript, added_tools=(draw.choice(others),))


def _change_result(transcript: Transcript, draw: random.Random) -> Transcript:
    return replace(transcript, ticket=1000 + (transcript.ticket + draw.randrange(1, 8000)) % 9000)


def _clear_output(transcript: Transcript, _: random.Random) -> Transcript:
    files = list(transcript.files)
    oldest = next(index for index, (_, text) in enumerate(files) if text != _CLEARED)
    files[oldest] = files[oldest][0], _CLEARED
    return replace(transcript, files=tuple(files))


def _drop_turn(transcript: Transcript, _: random.Random) -> Transcript:
    return replace(transcript, files=transcript.files[1:])


EDITS: dict[str, Callable[[Transcript, random.Random], Transcript]] = {
    "the date and folder change": _move_on,
    "a tool is added": _add_tool,
    "a tool's result changes": _change_result,
    "an old output is cleared": _clear_output,
    "the oldest turn is dropped": _drop_turn,
}
