# A site. Mount its folder, with client.toml, task.py and the data, at /site.
FROM python:3.11-slim
# Linux's torch wheels hold the CUDA libraries, so a GPU needs only the host's driver.
ARG EXTRAS=torch
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt "/src[$EXTRAS]"
RUN useradd --uid 10001 fedlane && install -d -o fedlane -m 700 /site
USER 10001
# Frameworks keep caches under the user's home and name, which an arbitrary user id lacks.
ENV HOME=/tmp USER=fedlane
WORKDIR /site
CMD ["fl-client", "--config", "client.toml"]
