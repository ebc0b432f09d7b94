from affix.engine.text.schemas.compiled import report

__all__ = ["report"]
