"""Carries a pipe's tensors through LLMDataDist's own pool, with no host-side address at all.

A key can be pulled before its data is written, and nothing compares shapes or tells the producer of
a pull. So each tensor is four rows, which the consumer pulls in this order:

    ready    published last, after the device has been synchronised; its content means nothing
    header   the dtype, the shape, and a nonce that names the other two
    data
    seal     withdrawn first on expiry, so if it is still there, the data was not freed in mid-pull
"""
