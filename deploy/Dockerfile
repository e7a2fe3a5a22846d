# A worker or the web page. docs/how-to/containers.md explains it. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile --build-arg BASE=ascendai/cann:TAG -t cann-farm .
#
# BASE is one of Huawei's CANN images, on Ubuntu or openEuler. With any other, mount a toolkit.
ARG BASE=ubuntu:22.04
FROM ${BASE}

COPY pyproject.toml README.md /src/
COPY farm /src/farm
COPY workers /src/workers
COPY deploy /src/deploy
RUN bash /src/deploy/setup.sh image \
    && rm -rf /src /var/lib/apt/lists/* /var/cache/dnf /var/cache/yum

USER 10001:10001
WORKDIR /var/lib/farm
# Docker kills a container 10 s after it has told it to stop.
ENV FARM_HOME=/var/lib/farm \
    FARM_TOOLKIT_ENV=/usr/local/Ascend/ascend-toolkit/set_env.sh \
    FARM_STOP_WITHIN=8
ENTRYPOINT ["/opt/farm/bin/farm"]
CMD ["worker"]
