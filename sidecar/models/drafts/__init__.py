"""Draft heads: small models that guess the next tokens from a decoder's hidden states."""
