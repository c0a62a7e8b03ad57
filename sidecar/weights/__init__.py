"""The engine's weights. From whatever source, they go through `writer.py` into `store.py`."""
