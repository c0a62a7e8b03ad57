"""Reserved for the TRL adapter. It exports nothing."""
