"""The IR: types, ops, weights, the op table and the text form."""
