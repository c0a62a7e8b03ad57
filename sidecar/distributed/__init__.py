"""What joins the ranks of a tensor-parallel engine."""
