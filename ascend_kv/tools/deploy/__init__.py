"""Generates a fleet's scripts and manifests from one topology file. The manual is docs/deployment.md."""
