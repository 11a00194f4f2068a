"""Runs written plans. It reads only the written files, never the IR."""
