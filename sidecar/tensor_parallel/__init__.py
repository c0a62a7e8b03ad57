"""One engine over several ranks: rank 0 schedules, and the others follow its orders."""
