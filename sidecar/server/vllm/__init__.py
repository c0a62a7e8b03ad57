"""The part of vLLM's API that TRL's trainers call. `docs/trl.md` lists it."""
