"""The batch-invariant kernels as functions with gradients, for `sidecar.training`.

Each forward pass is the engine's own kernel. The tests hold each backward pass to autograd of the
torch reference.
"""
