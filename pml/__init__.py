"""Prompt Markup Language: schemas of reusable modules, and prompts that import them."""

from affix.pml.client import AsyncClient, Client, ServerError
from affix.pml.compiler import MaxTokens, role
from affix.pml.errors import PMLError
from affix.pml.functions import PromptCall, prompt
from affix.pml.markup import decode
from affix.pml.prompts import Documents, Prompt, parse_prompt
from affix.pml.schemas import load_schema, parse_schema
from affix.pml.tree import Schema
from affix.pml.writer import to_pml

__all__ = [
    "AsyncClient",
    "Client",
    "Documents",
    "MaxTokens",
    "PMLError",
    "Prompt",
    "PromptCall",
    "Schema",
    "ServerError",
    "decode",
    "load_schema",
    "parse_prompt",
    "parse_schema",
    "prompt",
    "role",
    "to_pml",
]
