"""Models that draft from the target's hidden states."""
