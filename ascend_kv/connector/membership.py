"""Registers an engine with the proxies that its settings name."""

from collections.abc import Callable, Sequence
from typing import Any

from ascend_kv.base import net
from ascend_kv.base.net import Address
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.registration import Beat, Prefiller
from ascend_kv.vllm_support import ascend
from ascend_kv.vllm_support.connector_config import ConnectorSettings


def join(
    settings: ConnectorSettings,
    vllm_config: Any,
    lease_server: Address | None,
    *,
    prefills: bool,
    has_work: Callable[[], bool] = lambda: False,
    on_prefillers: Callable[[Sequence[Prefiller]], None] | None = None,
    lender: str | None = None,
    api_server: str | None = None,
) -> Heartbeat | None:
    """Starts the heartbeat, if this rank sends one. An engine that only decodes has no `lease_server`."""
    if not (settings.proxies and settings.http_port and _speaks_for_api_server(vllm_config.parallel_config)):
        return None
    host = (settings.host or "").strip("[]")
    http = str(
        Address(host if host and not net.is_wildcard(host) else net.default_host(), settings.http_port)
    )
    beats = (
        [Beat("P", http, str(lease_server), has_lease_server=True, links_ahead=True)] if lease_server else []
    )
    if vllm_config.kv_transfer_config.is_kv_consumer:
        recomputes = ascend.hands_requests_back(vllm_config)
        beats.append(
            Beat(
                "D",
                http,
                str(lease_server or http),
                recomputes=recomputes,
                prefills=prefills,
                links_ahead=bool(on_prefillers),
            )
        )
    for beat in beats:
        beat.lender, beat.api_server = lender, api_server if lender else None
    return Heartbeat(settings.proxies, beats, settings.secret_bytes, on_prefillers, has_work)


def announce_lender(
    settings: ConnectorSettings, lender: str, address: Address, api_server: str
) -> Heartbeat | None:
    """Starts the heartbeat of a rank that does not `join`, so that it is named with its first rank."""
    beat = Beat("lender", str(address), str(address), lender=lender, api_server=api_server)
    return Heartbeat(settings.proxies, [beat], settings.secret_bytes) if settings.proxies else None


def _speaks_for_api_server(parallel: Any) -> bool:
    """Whether this is the first data parallel rank of its API server, which is sure to be on its host."""
    if parallel.data_parallel_hybrid_lb:
        return not parallel.data_parallel_rank_local
    return bool(parallel.data_parallel_external_lb or parallel.data_parallel_index == 0)
