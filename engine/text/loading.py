from affix.engine.text.template import read_chat_template

__all__ = ["read_chat_template"]
