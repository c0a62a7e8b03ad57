"""The OpenAI-compatible API under `/v1`. `docs/http.md` describes it."""
