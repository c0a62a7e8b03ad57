"""The kernels in plain torch: their test oracles, and the path that the CPU runs."""
