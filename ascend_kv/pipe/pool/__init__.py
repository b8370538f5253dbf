"""The pipe backend on LLMDataDist's own memory pool, which needs only device IPs.

LLMDataDist lets a key be pulled before its data is written, compares no shapes, and does not tell the
producer of a pull. So each tensor is sent as four rows (keyed caches), which the consumer pulls in order:

    ready    published last, after the device has been synchronised; its content is ignored
    header   the dtype, the shape, and a nonce that names the next two rows
    data     the tensor's bytes
    seal     withdrawn first on expiry, so if it is still there, the data was not freed in mid-pull
"""
