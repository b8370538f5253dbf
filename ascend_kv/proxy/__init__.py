"""The HTTP proxy in front of an xPyD fleet. docs/proxy.md is its manual. Nothing here imports torch.

server               start-up and shutdown
routes, admin        the HTTP routes; those that need the secret
listener             client connections, and their limits
completion           one prompt: prefill, decode, retries and the release of its lease
prompt_list          a list of prompts, served as a completion for each
body, replies        the request's body; error responses
relay, streaming     forwarding D's output to the client, buffered or streamed
segments             continuing a request that D stopped as "recomputed"
routing              the choice of a P and a D, with no I/O
registry             the known instances and their health
heartbeats           the server that instances register with
lease_admin          releasing and listing leases on the Ps' lease servers
metrics              the Prometheus metrics
"""
