"""The HTTP front of an xPyD fleet. docs/proxy.md is its manual. Nothing here imports torch.

server               starting and stopping
routes, access       the HTTP routes; who may use the admin ones
listener             the clients' connections, and their limits
exchange             one request: prefill, decode, retries and release
body, replies        what a client asked for; what it gets when that fails
answers, streams     D's output on its way to the client
legs                 going on after "recomputed"
routing              which P and which D, as pure functions
fleet, registrar     the instances and their health; their heartbeats
books                calls to the Ps' lease books
"""
