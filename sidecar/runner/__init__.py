"""Turns a batch description into tokens."""
