"""Architectures, under Hugging Face's parameter names."""
