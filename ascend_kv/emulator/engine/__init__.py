"""The emulation of the real library's native code: memory, links and transfers."""
