"""Weights and configs from disk or the Hugging Face Hub."""
