"""Tickets, and the table, server and client of leases. Nothing here imports torch."""
