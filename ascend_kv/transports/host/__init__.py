"""The `local` and `tcp` transports."""
