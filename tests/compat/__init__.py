"""Today's code against earlier releases, so that a fleet can upgrade one instance at a time."""
