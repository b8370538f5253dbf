"""The preflight: what would stop a fleet, found before any weights load. The manual is docs/deployment.md.

duty                      what this process is to look at, from the flags and the topology
software, host, npus      the checks of one host
agreement                 the checks between hosts
probes, matrix            real bytes over every pair of devices
examination               all of these in order, on every rank of a launch
"""
