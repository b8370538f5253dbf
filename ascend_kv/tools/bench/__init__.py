"""`ascend-kv bench`: timed, verified transfers between prefill and decode processes.

`cases` turns the arguments into measurements of two kinds. `harness` times pulls between one producer and one
consumer in host memory. `launch` runs an xPyD topology, with one process for each `rank`.
"""
