# Jobs run inside the worker's container. For real work, set BASE to an image that has what your
# jobs need. docs/containers.md says which images will do.
ARG BASE=python:3.11-slim
FROM ${BASE}

USER 0
WORKDIR /
COPY pyproject.toml README.md CHANGELOG.md CONTRIBUTING.md LICENSE cli.py /opt/vramq/source/
COPY broker /opt/vramq/source/broker
COPY docs /opt/vramq/source/docs
COPY examples /opt/vramq/source/examples
COPY tests/formats/README.md /opt/vramq/source/tests/formats/
COPY gpu_worker /opt/vramq/source/gpu_worker
COPY scheduler /opt/vramq/source/scheduler
COPY vramq /opt/vramq/source/vramq
COPY docker /opt/vramq/source/docker
RUN sh /opt/vramq/source/docker/install.sh

# This comes after the installation, so that another account does not repeat it.
ARG JOB_USER=1000:1000
RUN sh /opt/vramq/source/docker/add-account.sh "${JOB_USER}"
USER ${JOB_USER}

# A subfolder, so that whichever user the container runs as creates it, and privately.
ENV VRAMQ_HOME=/var/lib/vramq/home
# What the base says of its own program does not hold for ours.
HEALTHCHECK NONE
STOPSIGNAL SIGTERM
ENTRYPOINT ["/opt/vramq/entrypoint"]
CMD ["vramq", "worker"]
