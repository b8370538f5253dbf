"""Settings, addresses, closing and worker threads: what every other layer uses."""
