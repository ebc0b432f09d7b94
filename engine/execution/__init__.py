"""Runs step plans on the device: the forward pass, sampling and anchor scores."""
