"""Says whether speculation pays, why not, and what to change."""
