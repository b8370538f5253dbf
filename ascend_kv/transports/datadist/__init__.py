"""Transfers between Ascend NPUs through LLMDataDist. docs/ascend.md lists what it assumes of the hardware."""
