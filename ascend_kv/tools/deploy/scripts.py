"""Bash scripts, for hosts and for pods. Whatever comes from the topology is quoted, so it stays text."""

import json
from shlex import join, quote
from textwrap import dedent, indent

from ascend_kv.tools.deploy import engines, ports, proxies
from ascend_kv.tools.deploy.placement import EngineGroup, Placement
from ascend_kv.tools.deploy.topology import Topology
from ascend_kv.tools.deploy.written import MARK

_FIND_SECRET = """\
    if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
      export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
      if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
        echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
        exit 2
      fi
    fi"""
_LOAD_CANN = """\
    set +eu
    source /usr/local/Ascend/ascend-toolkit/set_env.sh
    source /usr/local/Ascend/nnal/atb/set_env.sh
    set -eu"""
_FIND_LEADER = """\
    # The leader's name resolves only some seconds after its pod has started.
    for _ in {1..120}; do
      read -r leader _ < <(getent ahostsv4 "$LWS_LEADER_ADDRESS") && break
      sleep 1
    done
    export leader=${leader:?cannot resolve $LWS_LEADER_ADDRESS}"""
_STOP_TOGETHER = """\
    trap 'exit 0' TERM
    trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT"""
_ABOUT_RANKS = """\
    # The ranks step together, so when one ends the others are stopped. They share one
    # supervisor, which on SIGTERM stops none of them until all have finished their work."""
_RUN_RANKS = r'bash -euc "$(declare -f serve ranks); ranks \"\$@\"" "$0" "$@"'
_OBEY_SIGTERM = "trap 'exit 0' TERM  # a container's first process ignores a signal that it does not handle"


def for_proxy(topology: Topology, replica: proxies.Replica) -> str:
    which = "The" if replica.name == "proxy" else "A further"
    return _script(
        f"{which} proxy of {topology.name}. Run it on {replica.host}.",
        topology.secret and dedent(_FIND_SECRET),
        f'exec {join(proxies.command(topology, replica))} "$@"',
    )


def for_host(placement: Placement, group: EngineGroup) -> str:
    topology = placement.topology
    ranks = f", data parallel ranks {ports.describe(group.ranks)}" if group.ports.rpc else ""
    return _script(
        f"{group.side.capitalize()} instance {group.instance} of {topology.name}{ranks}. "
        f"Run it on {group.host.address}.",
        topology.secret and dedent(_FIND_SECRET),
        _exports(topology, group, quote(group.host.address)),
        _serve(placement, group, proxies.proxy_ip(topology), quote(group.leader.address)),
        _launch(topology, group, [str(rank) for rank in group.ranks]),
    )


def for_pod(placement: Placement, group: EngineGroup, proxy: str) -> str:
    """Builds the one script for every pod of the LeaderWorkerSet that `group` belongs to."""
    topology, count, is_split = placement.topology, len(group.ranks), group.num_hosts > 1
    ranks = [f"$((LWS_WORKER_INDEX * {count} + {n}))" if is_split else str(n) for n in range(count)]
    return _script(
        f"One pod of {topology.name}'s {group.side} side.",
        _OBEY_SIGTERM,
        topology.on_npus and dedent(_LOAD_CANN),
        is_split and dedent(_FIND_LEADER),
        _exports(topology, group, '"$HOST_IP"'),
        _serve(placement, group, proxy, '"$leader"' if is_split else '"$HOST_IP"'),
        # Whichever devices a pod is given, it numbers them from 0.
        _launch(topology, group._replace(devices=tuple(range(len(group.devices)))), ranks),
    )


def _script(title: str, *paragraphs: str | bool) -> str:
    head = f"#!/usr/bin/env bash\n{MARK}\n# {title}\nset -euo pipefail"
    return "\n\n".join([head, *(text for text in paragraphs if isinstance(text, str))]) + "\n"


def _exports(topology: Topology, group: EngineGroup, address_code: str) -> str:
    code = engines.network_variables(topology, address_code, quote(topology.interface_of(group.host)))
    code |= {name: quote(value) for name, value in engines.variables(topology, group.side).items()}
    lines = [f"export {name}={value}" for name, value in code.items()]
    for name, folders in engines.prepended_paths(topology, group.side).items():
        lines.append(f'export {name}={quote(folders)}"${{{name}:+:${name}}}"')
    return "\n".join(lines)


def _serve(placement: Placement, group: EngineGroup, proxy: str, leader_code: str) -> str:
    topology = placement.topology
    supervisor = f"{_supervisor(topology)} " if len(group.ranks) == 1 else ""
    lines = [
        f"exec {supervisor}vllm serve {quote(topology.model)}",
        '--host "$VLLM_HOST_IP"',
        '--port "$port"',
    ]
    if group.ports.rpc:
        lines += [
            f"--data-parallel-size {topology.sides[group.side].dp}",
            '--data-parallel-rank "$rank"',
            f"--data-parallel-address {leader_code}",
            f"--data-parallel-rpc-port {group.ports.rpc.start}",
        ]
    lines += map(join, engines.flags(topology, group.side))
    lines += [f"--kv-transfer-config {_transfer_config(placement, group, proxy)}", '"$@"']

    names = list(_arguments(group, 0, ""))
    body = ["local " + " ".join(f"{name}=${at}" for at, name in enumerate(names, 1)), f"shift {len(names)}"]
    if group.devices:
        body.append("export ASCEND_RT_VISIBLE_DEVICES=$devices")
    return "serve() {\n  " + "\n  ".join([*body, " \\\n    ".join(lines)]) + "\n}"


def _supervisor(topology: Topology) -> str:
    return f"ascend-kv supervise --timeout {topology.drain_timeout_s:g} --"


def _transfer_config(placement: Placement, group: EngineGroup, proxy: str) -> str:
    """Quotes the config's JSON, with `$port` wherever it depends on the engine's port."""
    # A placeholder might also occur in the user's text, so two ports are compared instead.
    one, other = (json.dumps(engines.transfer_config(placement, group, proxy, port)) for port in (1, 2))
    marked = "".join(ours if ours == theirs else "\0" for ours, theirs in zip(one, other, strict=True))
    return '"$port"'.join(map(quote, marked.split("\0")))


def _arguments(group: EngineGroup, engine: int, rank_code: str) -> dict[str, str]:
    """Returns one engine's arguments to the shell function `serve`, by name."""
    arguments = {"port": str(group.ports.http[engine])}
    if group.ports.rpc:
        arguments["rank"] = rank_code
    if each := len(group.devices) // len(group.ranks):
        arguments["devices"] = ",".join(map(str, group.devices[engine * each :][:each]))
    return arguments


def _launch(topology: Topology, group: EngineGroup, rank_codes: list[str]) -> str:
    calls = [
        " ".join(["serve", *_arguments(group, engine, rank).values(), '"$@"'])
        for engine, rank in enumerate(rank_codes)
    ]
    if len(calls) == 1:
        return calls[0]
    body = "\n".join([dedent(_STOP_TOGETHER), *(f"{call} &" for call in calls), "wait -n"])
    define = f"{dedent(_ABOUT_RANKS)}\nranks() {{\n{indent(body, '  ')}\n}}"
    return f"{define}\n\nexec {_supervisor(topology)} {_RUN_RANKS}"
