"""Quantized safetensors checkpoints: AWQ, GPTQ, compressed-tensors and FP8."""
