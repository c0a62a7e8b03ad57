"""Reserved for the DeepSpeed adapter. It exports nothing."""
