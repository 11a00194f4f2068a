"""The rule language and its engine, the base of passes, and pipelines."""
