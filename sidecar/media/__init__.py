"""Decodes and preprocesses a call's images and videos, on the caller's thread."""
