"""Checked Transformers folders."""
