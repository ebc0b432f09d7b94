"""GGUF files. A header is translated once into the folder that the rest of the engine reads."""
