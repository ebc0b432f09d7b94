"""A shortcut for CPUs: all the layers in one call to C, for the models that it supports."""
