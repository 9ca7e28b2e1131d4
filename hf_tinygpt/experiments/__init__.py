"""Fair comparisons: `sweep` makes the runs, and `compare` takes existing ones."""
