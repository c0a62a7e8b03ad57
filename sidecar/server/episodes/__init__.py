"""Episodes: the chat APIs under a base URL that records what was sampled."""
