"""Tensors as regions of bytes, plans that say which bytes go where, and every call into torch_npu."""
