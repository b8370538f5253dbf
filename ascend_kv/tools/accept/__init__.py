"""`ascend-kv accept`: tries on two NPUs what the library only assumes of them.

`checks` has a function for each assumption, and `subjects` what those run in child processes. `routes` times
the direct route against the packed one, and `report` writes it all down.
"""
