"""The pipe backend on LLMDataDist's own memory pool, which needs only device IPs.

LLMDataDist lets a key be pulled before its data is written, compares no shapes, and does not tell the
producer of a pull. So each tensor is sent as four rows (keyed caches), which the consumer pulls in order:

    ready    published last, after the device has been synchronised; its content is ignored
    header   the dtype, the shape, and a nonce that names the next two rows
    data     the tensor's bytes
    seal     withdrawn first on expiry, so if it is still there, the data was not freed in mid-pull

Tensors in order are named by their position, and their `ready` row is consumed only once their data has been
pulled. When one expires, its `ready` and `header` rows stay for a while as a tombstone, which the consumer
takes when it reports the gap. So the first `ready` row that is still there marks how far any consumer has
come. Two more rows are read without being consumed:

    progress         the producer's boot id and its positions; absent for a moment whenever they change
    ready progress   always there, except with a producer from release 0.1.0, which has neither
"""
