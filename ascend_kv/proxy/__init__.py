"""The HTTP proxy in front of an xPyD fleet. docs/proxy.md is its manual. Nothing here imports torch.

Serving HTTP
    server, listener          start-up and shutdown; client connections and their limits
    routes, admin             the routes; those that need the secret
    apis                      where each of vLLM's APIs keeps its fields
    body, bounded_json        a request's body; limits on decoding it
    headers, replies          what crosses the proxy, and request ids; error responses
One request
    completion                one prompt: its attempts, each a prefill and a decode
    prompt_list               a list of prompts, served as a completion for each
    one_engine                the routes that need no prefill
    dispatch                  the instances for each attempt
    routing, conversations    the choice by cache and load, with no I/O; later turns
    retries                   whether to try again, and whose fault it was
    upstream                  one HTTP request to an instance
    lease_admin               releasing and listing leases on the Ps' lease servers
D's answer
    relay                     the base class, and answers that are not streamed
    streaming, named_events   streams of choices; streams of named events
    events, usage             cutting a stream into events; P's count of cached tokens
    segments                  continuing a request that D stopped as "recomputed"
The fleet
    registry, instance        the known instances and their health
    heartbeats, drain         the server that instances register with; their drains
    models, resting           which models each serves; the rest of one that fails
    stalls                    the proxy's own stalls
Watching it
    request_log, metrics      a line and a header for each request; the Prometheus metrics
"""
