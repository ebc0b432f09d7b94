"""`affix eval`: what reusing spans costs in answer quality."""
