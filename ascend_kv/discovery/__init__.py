"""Heartbeats, by which a proxy learns of the engines in its fleet."""
