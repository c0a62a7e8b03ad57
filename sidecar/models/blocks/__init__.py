"""What layers are made of. Each block has its sizes, parameters, caches and forward pass."""
