"""Requests and replies between peers: versioned msgpack over ZeroMQ, on one thread."""
