"""Calls, requests and replies as typed values, which every channel carries."""
