"""TRL's online and distillation trainers, generating with sidecar. `docs/trl.md` is the guide."""

from sidecar.integrations.trl.construction import with_sidecar
from sidecar.integrations.trl.hooks import make_rollout_func, use_sidecar
from sidecar.integrations.trl.rewards import make_reward_func
from sidecar.integrations.trl.teacher import top_logprobs

__all__ = ["make_reward_func", "make_rollout_func", "top_logprobs", "use_sidecar", "with_sidecar"]
