# Two images: `agent` for the agents and the control plane, and `runner`, which adds torch and a compiler.
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /app
COPY pyproject.toml constraints.txt deploy/requirements.py ./
RUN python requirements.py > /tmp/requirements && pip install -c constraints.txt -r /tmp/requirements

FROM base AS source
COPY agent_runtime agent_runtime
COPY gpu_runner gpu_runner
COPY orchestrator orchestrator
COPY fusewright fusewright
COPY prompts prompts
COPY AGENTS.md ./
RUN chmod -R a+rX /app && python -m compileall -q /app

FROM base AS runner
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python requirements.py runner > /tmp/requirements && pip install -c constraints.txt -r /tmp/requirements
COPY --from=source /app /app
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1 HOME=/workspace TMPDIR=/workspace USER=fusewright
USER 10001:10001

FROM base AS agent
RUN apt-get update && apt-get install -y --no-install-recommends tinyproxy-bin git && rm -rf /var/lib/apt/lists/*
RUN python requirements.py models mcp agents kubernetes telemetry > /tmp/requirements && pip install -c constraints.txt -r /tmp/requirements
# A new volume takes its owner from here.
RUN install -d -o 10001 -g 10001 /data
RUN printf '#!/bin/sh\nexec python -P -m fusewright "$@"\n' > /usr/local/bin/fusewright && chmod +x /usr/local/bin/fusewright
COPY --from=source /app /app
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1 HOME=/workspace TMPDIR=/workspace USER=fusewright
USER 10001:10001
