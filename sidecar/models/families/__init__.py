"""The architectures that run on our own layers. `table.py` lists them by model type."""
