"""The part of vLLM's API that TRL's trainers call. `docs/http.md` lists it."""
