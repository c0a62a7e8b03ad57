"""The handle of an episode on a server."""

from typing import Self

from sidecar.notices import warn
from sidecar.protocol.channel import Channel
from sidecar.protocol.episodes import CloseEpisode, EpisodeRecord, GetEpisode, Trajectory, Turn


class Episode:
    """One run of an agent. Give the agent one of the base URLs, and then read what it sampled.

    `Client.open_episode` makes one. Closing it, as a `with` block does, brings its record here.
    """

    def __init__(self, channel: Channel, server_url: str, episode_id: str) -> None:
        self._channel, self.id = channel, episode_id
        self.anthropic_base_url = f"{server_url}/episodes/{episode_id}"
        self.openai_base_url = f"{self.anthropic_base_url}/v1"
        self._final: EpisodeRecord | None = None

    def trajectories(self) -> list[Trajectory]:
        """All that was sampled so far. Each sampled token is in the mask of exactly one."""
        record = self._record()
        if fields := ", ".join(record["overridden"]):
            warn(f"an episode sampled by its own sampling_params, and not by its agent's {fields}")
        if record["num_unfinished"]:
            warn(
                "an episode's trajectories lack samples that were still running, were aborted, or "
                "whose client left before their end"
            )
        return [Trajectory(**each) for each in record["trajectories"]]

    def turns(self) -> list[Turn]:
        """Where each sample is in the trajectories, in the order in which they ended."""
        return self._record()["turns"]

    def close(self) -> None:
        """End the episode on the server. `trajectories` and `turns` still answer."""
        if self._final is None:
            self._final = self._record()
            self._channel.call(CloseEpisode(self.id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record(self) -> EpisodeRecord:
        return self._final or self._channel.call(GetEpisode(self.id))
