# ascend-kv on the vllm-ascend image. From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg TAG=v0.23.0-a3 -t ascend-kv:v0.23.0-a3 .
# TAG is vllm-ascend's: v0.23.0 for Atlas A2, v0.23.0-a3 for A3, and v0.9.1 for the V0 pipe.
ARG TAG=v0.23.0
FROM quay.io/ascend/vllm-ascend:${TAG}

# Named one by one, so that no fleet's secret under deploy/ gets into the image.
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /opt/ascend-kv/
COPY csrc /opt/ascend-kv/csrc
COPY ascend_kv /opt/ascend-kv/ascend_kv

# The image's packages match its CANN and each other, so pip must leave them as they are.
RUN python3 -m pip list --format=freeze --exclude ascend-kv > /opt/ascend-kv/installed.txt \
 && python3 -m pip install --no-cache-dir --constraint /opt/ascend-kv/installed.txt /opt/ascend-kv
