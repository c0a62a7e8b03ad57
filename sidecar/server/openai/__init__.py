"""OpenAI's routes. `docs/openai.md` describes them."""
