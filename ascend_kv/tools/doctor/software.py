"""Checks whether the installed versions go together."""

from collections.abc import Iterator

from ascend_kv.base.versions import DRIVER_RECORD, series
from ascend_kv.tools.deploy.topology import OLDEST_CONNECTOR_RELEASE, PIPE_RELEASE
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning
from ascend_kv.tools.doctor.scope import CheckScope
from ascend_kv.transports.datadist import modes

CHECK = "versions"

_OLDEST_CANN = {"pool": (8, 2), "listen": (8, 5), "hixl": (9, 0)}
_USE_THE_IMAGE = "use the image of deploy/Dockerfile, whose parts match"


def check(scope: CheckScope, versions: dict[str, str]) -> Iterator[Finding]:
    yield ok(CHECK, ", ".join(f"{part} {version}" for part, version in versions.items()))
    yield from _check_vllm(scope, versions)
    if scope.on_npus and not scope.options.emulate:
        yield from _check_ascend(scope, versions)


def _check_vllm(scope: CheckScope, versions: dict[str, str]) -> Iterator[Finding]:
    """Checks vLLM's version. Without a topology it only warns, because vLLM may not be needed."""
    vllm = versions.get("vllm")
    problem = fault if scope.topology and not scope.options.emulate else warning
    if not vllm:
        if scope.topology:
            yield problem(CHECK, "vLLM is not installed", "run doctor where the engines will run")
    elif series(vllm) < OLDEST_CONNECTOR_RELEASE and not vllm.startswith(PIPE_RELEASE):
        yield problem(CHECK, f"no connector of ours works in vLLM {vllm}", "install vLLM 0.23 or later")
    elif scope.topology and scope.uses_pool != vllm.startswith(PIPE_RELEASE):
        yield problem(
            CHECK,
            f"the scripts are not written for vLLM {vllm}",
            "set vllm_ascend in the topology to the release that is installed, and run deploy again",
        )


def _check_ascend(scope: CheckScope, versions: dict[str, str]) -> Iterator[Finding]:
    for plugin, base in (("torch-npu", "torch"), ("vllm-ascend", "vllm")):
        if {plugin, base} <= versions.keys() and series(versions[plugin]) != series(versions[base]):
            message = f"{plugin} {versions[plugin]} is not made for {base} {versions[base]}"
            # vllm-ascend's main branch is numbered after its last release, not after its vLLM.
            yield (fault if base == "torch" else warning)(CHECK, message, _USE_THE_IMAGE)
    if scope.topology and "vllm-ascend" not in versions:
        yield fault(CHECK, "vllm-ascend is not installed", _USE_THE_IMAGE)
    mode = "pool" if scope.uses_pool else "hixl" if scope.settings.datadist_mode == "hixl" else "listen"
    cann, driver = versions.get("CANN"), versions.get("driver")
    if cann and series(cann) >= (9, 1) and scope.uses_device_network and not scope.uses_pool:
        if not driver:
            remedy = f"mount {DRIVER_RECORD}, or check that the driver is 25.5 or later"
            yield warning(CHECK, "the driver's version is unknown, so it is taken to be new enough", remedy)
        elif series(driver) < modes.OLDEST_DRIVER_FOR_1_3:
            message = f"driver {driver} is too old for hixl's 1.3 resource, which is the quickest"
            yield warning(CHECK, message, "install driver 25.5 or later on every host")
    if cann and scope.uses_device_network and series(cann) < _OLDEST_CANN[mode]:
        needed = "install CANN {}.{} or later".format(*_OLDEST_CANN[mode])
        if scope.uses_pool:
            yield warning(CHECK, f"the pool was not written for CANN {cann}", f"if a pair fails, {needed}")
        else:
            yield fault(CHECK, f"CANN {cann} has no {mode} mode", needed)
