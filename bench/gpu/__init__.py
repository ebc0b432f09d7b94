"""`affix bench gpu`."""
