"""Attention backends. Each prepares once for a batch, and then runs once for each layer."""
