"""The OpenAI-compatible API under `/v1`. `docs/openai.md` describes it."""
