"""Races against other libraries. docs/performance.md has the commands."""
