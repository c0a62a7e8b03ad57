"""TRL's online trainers, generating with sidecar. `docs/trl.md` is the guide."""

from sidecar.integrations.trl.hooks import make_rollout_func, use_sidecar
from sidecar.integrations.trl.rewards import make_reward_func

__all__ = ["make_reward_func", "make_rollout_func", "use_sidecar"]
