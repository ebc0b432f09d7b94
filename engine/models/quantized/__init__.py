"""Quantized safetensors checkpoints: AWQ, GPTQ, compressed-tensors, FP8 and MXFP4."""
