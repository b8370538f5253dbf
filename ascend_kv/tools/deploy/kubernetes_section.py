"""The topology file's `kubernetes` section."""

from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ascend_kv.tools.deploy.section import Section
from ascend_kv.tools.deploy.values import SecretVariable, matching

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"

Key = Annotated[str, matching(f"({_DOMAIN}/)?{_NAME}", "a name or domain/name, such as kubernetes.io/arch")]
LabelValue = Annotated[str, matching(f"({_NAME})?", "up to 63 letters and digits, with - _ . between them")]
Quantity = Annotated[
    str,
    matching(
        r"([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?", "an amount, such as 8, 500m or 64Gi"
    ),
]


class SecretKey(Section):
    """Names a value in a Kubernetes Secret. The key defaults to the variable's name."""

    name: Annotated[str, matching(_DOMAIN, "the name of a Secret")]
    key: Annotated[str, matching(r"[-A-Za-z0-9_.]{1,253}", "a key of the Secret")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_value(cls, given: Any) -> Any:
        if not isinstance(given, dict | cls):
            raise ValueError("expected {name: SECRET, key: KEY}; the value itself stays in that Secret")
        return given


class Toleration(Section):
    """An entry of `tolerations`, under Kubernetes' own names."""

    key: Key | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: LabelValue | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    tolerationSeconds: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # noqa: N815

    @model_validator(mode="after")
    def _require_agreement(self) -> "Toleration":
        if self.operator == "Exists" and self.value:
            raise ValueError("the operator Exists takes no value")
        if self.operator != "Exists" and not self.key:
            raise ValueError("it needs a key, or the operator Exists")
        if self.tolerationSeconds is not None and self.effect != "NoExecute":
            raise ValueError("tolerationSeconds needs the effect NoExecute")
        return self


class Resources(Section):
    """A container's requests and limits."""

    requests: dict[Key, Quantity] = Field(default_factory=dict)
    limits: dict[Key, Quantity] = Field(default_factory=dict)


class PodSettings(Section):
    """What a topology adds to the pods of one role."""

    secret_env: dict[SecretVariable, SecretKey] = Field(default_factory=dict)
    node_selector: dict[Key, LabelValue] = Field(default_factory=dict)
    tolerations: list[Toleration] = Field(default_factory=list)
    resources: Resources = Resources()


class Kubernetes(Section):
    """The `kubernetes` section: settings that only the manifests use."""

    namespace: Annotated[str, matching(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "a namespace")] = "default"
    image: Annotated[str, matching(r"\w[-\w./:@]*", "the name of an image")] | None = None
    npu_resource: Annotated[str, matching(r"[-a-z0-9.]+/[-\w.]+", "domain/name")] = "huawei.com/Ascend910"
    model_claim: Annotated[str, matching(r"[a-z0-9][-a-z0-9.]*", "the name of a volume claim")] | None = None
    surge: bool = False
    engines: PodSettings = PodSettings()
    prefill: PodSettings = PodSettings()
    decode: PodSettings = PodSettings()
    proxy: PodSettings = PodSettings()

    @model_validator(mode="after")
    def _require_requests_within_limits(self) -> "Kubernetes":
        roles = {"prefill": self.of_side("prefill"), "decode": self.of_side("decode"), "proxy": self.proxy}
        for role, pod in roles.items():
            for name, request in pod.resources.requests.items():
                if _amount(request) > _amount(limit := pod.resources.limits.get(name, request)):
                    raise ValueError(
                        f"{role} pods request {request} of {name}, which is over their limit of {limit}"
                    )
        return self

    @property
    def pods(self) -> dict[str, PodSettings]:
        return {name: value for name, value in self if isinstance(value, PodSettings)}

    def of_side(self, side: str) -> PodSettings:
        """Adds a side's own settings to those of all engines."""
        shared, own = self.engines, self.pods[side]
        return PodSettings(
            secret_env=shared.secret_env | own.secret_env,
            node_selector=shared.node_selector | own.node_selector,
            tolerations=shared.tolerations + own.tolerations,
            resources=Resources(
                requests=shared.resources.requests | own.resources.requests,
                limits=shared.resources.limits | own.resources.limits,
            ),
        )


def _amount(quantity: str) -> Decimal:
    number = quantity.rstrip("mkKMGTPEi")
    unit = quantity[len(number) :]
    power = {"": 0, "m": -1}.get(unit[:1], "KMGTPE".find(unit[:1].upper()) + 1)
    return Decimal(number) * Decimal(1024 if unit.endswith("i") else 1000) ** power
