"""Decides what each step computes. It works on integers, and never sees a tensor."""
