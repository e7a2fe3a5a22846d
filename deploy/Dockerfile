# A worker or the web page. Untried: no container engine has built or run this file.
# From the top of the checkout: docker build -f deploy/Dockerfile -t cann-farm .
#
# The toolkit is mounted, not copied. Choose a BASE that has the Python packages which your toolkit needs,
# and a C++ runtime no older than that of the hosts that build the tiling library.
ARG BASE=ubuntu:22.04
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap make python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY farm /src/farm
COPY workers /src/workers
RUN python3 -m venv /opt/farm \
    && /opt/farm/bin/pip install --no-cache-dir /src \
    && useradd --system --user-group --create-home --home-dir /var/lib/farm farm

USER farm
WORKDIR /var/lib/farm
ENV FARM_HOME=/var/lib/farm
ENTRYPOINT ["/opt/farm/bin/farm"]
CMD ["worker"]
