"""Helpers that every suite may import."""
