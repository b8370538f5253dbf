"""The owner leases blocks and a reader pulls them. The pull counts only if the lease outlasted it."""
