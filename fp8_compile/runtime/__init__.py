"""What happens around each call of a compiled graph: names, options, state and records."""
