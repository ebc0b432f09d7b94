"""Prompt Markup Language."""
