from affix.cluster.api.middleware import context_of as exchange_of  # noqa: F401
