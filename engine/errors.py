"""Errors whose message is meant for the user."""


class RequestError(ValueError):
    """The request can't be served as written."""


class ContextLengthError(RequestError):
    """The request is longer than the model's context."""


class ModelError(ValueError):
    """The model can't be found, isn't supported, or doesn't fit."""
