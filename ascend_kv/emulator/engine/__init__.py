"""What is native code in the real library: memory, links and transfers."""
