# Jobs run inside the worker's container. For real work, set BASE to an image that has Python 3.10
# or later and what your jobs need.
ARG BASE=python:3.11-slim
FROM ${BASE}

COPY pyproject.toml README.md LICENSE cli.py /opt/vramq/
COPY broker /opt/vramq/broker
COPY gpu_worker /opt/vramq/gpu_worker
COPY scheduler /opt/vramq/scheduler
COPY vramq /opt/vramq/vramq
RUN pip install --no-cache-dir /opt/vramq \
    && mkdir --mode=1777 /var/lib/vramq

# A subfolder, so that whichever user the container runs as creates it, and privately.
ENV VRAMQ_HOME=/var/lib/vramq/home
USER 1000:1000
CMD ["vramq", "worker"]
