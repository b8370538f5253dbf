"""Finds what would stop a fleet, before any weights load. The manual is docs/deployment.md.

scope                     what this process checks, from the flags and the topology
software, host, npus      the checks of one host
cross_host                the checks between hosts
probes, matrix            a real transfer over every pair of devices
findings                  the result of a check
runner                    runs all the checks in order, on every rank of a launch
"""
