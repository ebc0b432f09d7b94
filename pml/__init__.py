"""Prompt Markup Language: schemas of reusable modules, and prompts that import them."""

from affix.pml.errors import PMLError
from affix.pml.prompts import Prompt, parse_prompt
from affix.pml.schemas import load_schema, parse_schema
from affix.pml.source import decode
from affix.pml.tree import Schema
from affix.pml.writer import to_pml

__all__ = [
    "PMLError",
    "Prompt",
    "Schema",
    "decode",
    "load_schema",
    "parse_prompt",
    "parse_schema",
    "to_pml",
]
