"""What every dialect stands on: types, the op base, the factor map, the builder and the text."""
