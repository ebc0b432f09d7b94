"""Fixed limits on requests. Each is above real use; docs/operations.md lists them."""

BODIES_HELD = 64
"""All open requests together may have sent this many times the largest body."""
MAX_CONTAINERS = 2**17
"""JSON arrays and objects in a body."""
MAX_UNKNOWN_FIELDS = 64
MAX_N = 128
MAX_CHOICES = 1024
"""Prompts in a batch, times `n`."""
MAX_MESSAGES = 8192
MAX_PARTS = 4096
MAX_POOLED_INPUTS = 2048
"""Texts to embed, or documents to rerank."""
MAX_SPANS = 1024
MAX_IMAGES = 100
MAX_ALL_IMAGES_BYTES = 64 * 2**20
"""In one request. One image's limits are in `utils/images.py`."""
MAX_CONTEXTS = 16
"""How many contexts long a text may be that is only counted, or will be truncated."""
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_LOGPROBS = 20
MAX_TOOLS = 256
MAX_JSON_SCHEMA_BYTES = 256 * 2**10
MAX_NAME_CHARACTERS = 256
"""Of a salt, an id or a name."""
MAX_DOCUMENTS = 10_000
"""Given to a collection in one request, and removed from it."""
MAX_DOCUMENT_NAME_CHARACTERS = 1024
MAX_PAGE = 10_000
KEEP_ALIVE_SECONDS = 15
"""A stream is never silent for longer, since clients and proxies give up on one that is."""
UNREAD_SECONDS = 60
"""A stream whose client reads nothing for this long is dropped."""
