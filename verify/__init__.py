"""Checks written files against their source, and finds the pass that is at fault."""
