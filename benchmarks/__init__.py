"""Races against other libraries. Run them from the repository's root; docs/performance.md has the commands."""
