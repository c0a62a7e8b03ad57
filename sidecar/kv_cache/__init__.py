"""What each layer caches, how many pages fit, and who holds each page."""
