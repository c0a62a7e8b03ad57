"""The weights that a new head starts from."""

from collections.abc import Iterator

import torch

from sidecar.models.drafts.spec import DraftSpec


def initial_weights(spec: DraftSpec, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """It starts as the mean of its two inputs, to which its layer adds nothing."""
    generator = torch.Generator(device).manual_seed(0)
    for parameter in spec.layout.parameters:
        name, values = parameter.name, torch.zeros(parameter.shape, device=device)
        if values.ndim == 1:
            values.fill_(1)
        elif name == f"{spec.fusion}.weight":
            for half in values.chunk(2, dim=1):
                half.diagonal().fill_(0.5)
        elif len(parameter.parts) > 1:  # what reads the residual stream
            values.normal_(0, values.shape[1] ** -0.5, generator=generator)
        yield name, values
