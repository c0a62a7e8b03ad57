"""The weights that a new head starts from."""

from collections.abc import Iterator

import torch

from sidecar.models.drafts.spec import DraftSpec


def initial_weights(spec: DraftSpec, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Its layer adds nothing at first."""
    generator = torch.Generator(device).manual_seed(0)
    for parameter in spec.layout.parameters:
        name, values = parameter.name, torch.zeros(parameter.shape, device=device)
        if values.ndim == 1:
            values.fill_(1)
        elif not name.endswith(("o_proj.weight", "down_proj.weight")):
            values.normal_(0, values.shape[1] ** -0.5, generator=generator)
        yield name, values
