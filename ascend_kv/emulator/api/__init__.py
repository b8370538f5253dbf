"""The Python layer of `llm_datadist`. Its classes depend on the release, so only `install` imports it."""

from . import config, datadist, descriptions, enums, managers, status, unused

_TYPES = {
    **{
        name: getattr(descriptions, name)
        for name in ("CacheDesc", "CacheKey", "CacheKeyByIdAndIndex", "BlocksCacheKey", "Cache", "KvCache")
    },
    **{name: getattr(enums, name) for name in ("Placement", "RegisterMemStatus", "Memtype")},
    **{
        name: getattr(unused, name)
        for name in (
            "LayerSynchronizer",
            "TransferConfig",
            "TransferWithCacheKeyConfig",
            "CacheTask",
            "MemInfo",
        )
    },
}
_STATUS = {
    "LLMStatusCode": status.LLMStatusCode,
    "LLMException": status.LLMException,
    "Status": status.Status,
}
_CONFIGS = {"LLMRole": enums.LLMRole, "LLMClusterInfo": config.LLMClusterInfo, "LlmConfig": config.LlmConfig}
_FROM_V1 = {
    "KvCacheManager": managers.KvCacheManager,
    "Tensor": unused.Tensor,
    "TensorDesc": unused.TensorDesc,
}

# Parents come before their children.
MODULES: dict[str, dict[str, object]] = {
    "llm_datadist": {
        **_TYPES,
        **_STATUS,
        **_CONFIGS,
        **_FROM_V1,
        "LLMConfig": config.LlmConfig,
        "DataType": enums.DataType,
        "LLMDataDist": datadist.LLMDataDist,
    },
    "llm_datadist.status": {**_STATUS},
    "llm_datadist.configs": {**_CONFIGS},
    "llm_datadist.data_type": {"DataType": enums.DataType},
    "llm_datadist.v2": {},
    "llm_datadist.v2.llm_types": _TYPES,
    "llm_datadist.v2.cache_manager": {"CacheManager": managers.CacheManager},
    "llm_datadist.v2.llm_datadist": {"LLMDataDist": datadist.LLMDataDist},
}

V1_MEMBERS: dict[str, object] = {
    **_FROM_V1,
    "LLMStatusCode": status.V1StatusCode,
    "LLMException": status.V1Exception,
    "KvCache": descriptions.V1KvCache,
}
